import pytest
import timm
import torch
from transformers import TimmWrapperForImageClassification

import hf_attn_scores as hfa

from ..support.oracle import assert_close
from .comparing import assert_as_it_was

VIT = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"


@pytest.mark.parametrize("is_fused", [True, False])
def test_the_pretrained_vit(is_fused):
    model, image = timm.create_model(VIT, pretrained=True).eval(), torch.rand(2, 3, 224, 224)
    for block in model.blocks:
        block.attn.fused_attn = is_fused
    maps = assert_as_it_was(model, lambda: model(image))
    assert maps[11] is maps["blocks.11.attn"] and maps[11][0].shape == (2, 3, 197, 197)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("swin_tiny_patch4_window7_224", {"depths": (2, 2), "embed_dim": 24, "num_heads": (2, 2)}),
        ("swinv2_tiny_window8_256", {"depths": (2,), "embed_dim": 24, "num_heads": (2,), "window_size": 7}),
        ("cait_xxs24_224", {"depth": 1}),
        ("xcit_nano_12_p16_224", {"depth": 1}),
    ],
)
def test_windows_biases_talking_heads_and_attention_over_channels(name, options):
    model, image = timm.create_model(name, img_size=112, num_classes=5, **options).eval(), torch.rand(2, 3, 112, 112)
    with torch.no_grad():
        expected = model(image)
        with hfa.record(model, lambda a: a.sum(-1)) as sums:
            assert_close(model(image), expected, 1e-4)
    assert len(sums) >= 2 and all(len(each) == 1 for each in sums.values())
    for (total,) in sums.values():
        assert_close(total, torch.ones_like(total), 1e-4)


def test_transformers_wrapper_of_timm_has_lazy_maps():
    model, seen = (
        TimmWrapperForImageClassification.from_pretrained(f"timm/{VIT}", attn_implementation="flash_scores"),
        [],
    )
    attention, image = model.timm_model.blocks[3].attn, torch.rand(1, 3, 224, 224)
    with hfa.record(model, layers=[3]) as maps:
        logits = model(image).logits
    attention.fused_attn = False
    attention.attn_drop.register_forward_hook(lambda _, args, weights: seen.append(weights))
    assert_close(model(image).logits, logits, 1e-4)
    assert isinstance(seen[0], hfa.AttentionMap)
    assert_close(seen[0].dense(), maps[3][0].dense(), 1e-4)


def test_the_example(run_example, tmp_path):
    assert "12 layers of 196 patches" in run_example("timm_vit")
    assert (tmp_path / "rollout.png").read_bytes().startswith(b"\x89PNG")
