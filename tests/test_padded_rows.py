"""The padded rows of a left-padded batch are zero. Neither the docs' recipes nor the loss may suffer from that."""

import re

import pytest
import torch

import hf_attn_scores as hfa

from .support.models import batch, pair, small
from .support.oracle import assert_close
from .support.pages import PAGES


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_recipes_for_reading_maps_are_finite_with_their_gradients(dtype, nothing_is_small):
    model = small(num_attention_heads=8).to(dtype)
    a = model(**batch(64), output_attentions=True).attentions[0]
    assert not a[0, :, :3].any()
    blocks = re.findall(r"```python\n(.*?)```", PAGES["docs/reading-maps.md"], re.DOTALL)
    recipes = [re.sub(r"^assert .*", "", block, flags=re.MULTILINE) for block in blocks[1:4]]
    exec("\n".join(recipes), scope := {"a": a, "torch": torch, "hfa": hfa})
    for name in ("shares", "lazy", "sharpened", "by_block", "two_hops", "loss", "edited"):
        (gradient,) = torch.autograd.grad(
            scope[name].float().square().sum(), model.model.layers[0].self_attn.q_proj.weight, retain_graph=True
        )
        assert scope[name].isfinite().all() and gradient.isfinite().all(), name


@pytest.mark.parametrize("readout", [hfa.entropy, hfa.varentropy, hfa.sink_mass, lambda a: hfa.rollout([a], 0)])
def test_a_readout_is_finite_with_its_gradient(readout):
    model = small()
    result = readout(model(**batch(20), output_attentions=True).attentions[0])
    (gradient,) = torch.autograd.grad(result.square().sum(), model.model.layers[0].self_attn.q_proj.weight)
    assert result.isfinite().all() and gradient.isfinite().all()


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2"])
def test_the_loss_and_its_gradients_are_sdpa_s(kind):
    inputs, results = batch(20, padding=7), []
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)  # the last padded row still counts
    for model in (small(kind), small(kind, "sdpa")):
        loss = model(**inputs, labels=labels).loss
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    for ours, expected in zip(*results):
        assert_close(ours, expected, 1e-5)


def test_a_boolean_mask_hides_keys_as_under_sdpa_where_eager_adds_it():
    (ours, eager), ids = pair(), batch(padding=0)["input_ids"]
    mask = torch.ones(2, 1, 12, 12, dtype=torch.bool).tril()
    mask[..., 3:, 2] = False
    output = ours(ids, mask, output_attentions=True)
    assert not output.attentions[0][..., 3:, 2].any()
    assert_close(output.logits, small("llama", "sdpa")(ids, mask).logits, 1e-5)
    assert_close(eager(ids, mask).logits, eager(ids, mask.float()).logits, 0)
