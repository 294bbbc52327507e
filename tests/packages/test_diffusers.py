import string

import pytest
import torch
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    FluxTransformer2DModel,
    StableDiffusionPipeline,
    UNet2DConditionModel,
    WanTransformer3DModel,
)
from diffusers.models.attention_processor import AttnProcessor
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

import hf_attn_scores as hfa

from ..support.oracle import assert_close
from .comparing import assert_as_it_was

WORDS = "up_blocks.1.attentions.0.transformer_blocks.0.attn2"


def unet():
    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    return UNet2DConditionModel(
        **blocks,
        block_out_channels=(32, 32),
        sample_size=8,
        layers_per_block=1,
        cross_attention_dim=16,
        attention_head_dim=4,
    ).eval()


@pytest.mark.parametrize("is_written_out", [False, True])
@pytest.mark.parametrize("is_padded", [False, True])
def test_a_unet(is_written_out, is_padded):
    model, latents, words = unet(), torch.randn(2, 4, 8, 8), torch.randn(2, 7, 16)
    mask = (torch.arange(7) < torch.tensor([[7], [4]])).long() if is_padded else None
    if is_written_out:
        model.set_attn_processor(AttnProcessor())
    maps = assert_as_it_was(model, lambda: model(latents, 10, words, encoder_attention_mask=mask).sample)
    assert maps[WORDS][0].shape == (2, 4, 64, 7)


@torch.no_grad()
def test_hiding_a_word_from_a_unet_equals_masking_it():
    model, latents, words = unet(), torch.randn(1, 4, 8, 8), torch.randn(1, 7, 16)
    expected = model(latents, 10, words, encoder_attention_mask=(torch.arange(7) != 2).long()[None]).sample
    with hfa.edit(model, keys=[2], layers=[path for path, _ in model.named_modules() if path.endswith("attn2")]):
        assert_close(model(latents, 10, words).sample, expected, 1e-4)


def test_flux():
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    model = FluxTransformer2DModel(in_channels=4, num_layers=1, num_single_layers=1, axes_dims_rope=(4, 4, 8), **sizes)
    inputs = {
        "hidden_states": torch.randn(2, 36, 4),
        "encoder_hidden_states": torch.randn(2, 9, 32),
        "pooled_projections": torch.randn(2, 32),
        "timestep": torch.tensor([0.5, 0.2]),
        "img_ids": torch.randint(6, (36, 3)).float(),
        "txt_ids": torch.zeros(9, 3),
    }
    maps = assert_as_it_was(model.eval(), lambda: model(**inputs).sample)
    assert {path: each[0].shape for path, each in maps.items()} == {
        "transformer_blocks.0.attn": (2, 2, 45, 45),
        "single_transformer_blocks.0.attn": (2, 2, 45, 45),
    }


def test_a_video_model():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 16, "freq_dim": 32, "ffn_dim": 32}
    model = WanTransformer3DModel(in_channels=4, out_channels=4, num_layers=2, rope_max_seq_len=32, **sizes).eval()
    video, words = torch.randn(1, 4, 3, 8, 8), torch.randn(1, 7, 16)
    maps = assert_as_it_was(model, lambda: model(video, torch.tensor([10]), words).sample)
    assert maps[1] is maps["blocks.1.attn1"] and maps["blocks.1.attn2"][0].shape == (1, 2, 48, 7)


def test_the_example_on_a_small_random_pipeline(run_example, tmp_path):
    pieces = ["<|startoftext|>", "<|endoftext|>", *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    tokenizer = CLIPTokenizer({piece: number for number, piece in enumerate(pieces)}, [], model_max_length=7)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder = CLIPTextModel(CLIPTextConfig(vocab_size=28, bos_token_id=0, eos_token_id=1, **sizes))
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    pipeline = StableDiffusionPipeline(AutoencoderKL(), encoder, tokenizer, unet(), scheduler, None, None, None, False)
    pipeline.save_pretrained(tmp_path / "model")
    assert "3 words in 4 layers" in run_example("diffusion_words", "a b c", "--model", "model", "--steps", "2")
    heat = run_example.variables["heat"]
    assert heat.shape == (3, 32, 32) and heat.min() > 0 and heat.sum(0).max() < 1
    assert (tmp_path / "words.png").read_bytes().startswith(b"\x89PNG")
