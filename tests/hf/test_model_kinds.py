"""Images, audio, ALiBi and other caches."""

import wave
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText, AutoModelForMaskedLM, cache_utils

import hf_attn_scores as hfa

from ..support.models import assert_same_maps, batch, build, config_of, generate, pair
from ..support.oracle import assert_close

IMAGE, IMAGE_START = 60, 61
VISION = {"hidden_size": 32, "intermediate_size": 32}


def gemma3():
    vision = {**VISION, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 4}
    text = config_of("gemma3_text", sliding_window=6, layer_types=["sliding_attention", "full_attention"]).to_dict()
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=16, image_token_index=IMAGE
    )
    return config, {"pixel_values": torch.randn(2, 3, 32, 32)}, "token_type_ids"


def qwen_vl():
    vision = {
        **VISION,
        "depth": 2,
        "num_heads": 2,
        "out_hidden_size": 32,
        "patch_size": 4,
        "window_size": 16,
        "fullatt_block_indexes": [1],
    }
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = config_of("qwen2_5_vl_text", rope_parameters=rope).to_dict()
    tokens = {"image_token_id": IMAGE, "vision_start_token_id": IMAGE_START}
    config = AutoConfig.for_model("qwen2_5_vl", text_config=text, vision_config=vision, **tokens)
    return (
        config,
        {"pixel_values": torch.randn(128, 96), "image_grid_thw": torch.tensor([[1, 8, 8]] * 2)},
        "mm_token_type_ids",
    )


def with_an_image(make):
    config, inputs, kinds = make()
    inputs |= batch(28)
    ids = inputs["input_ids"].clamp_(max=IMAGE - 1)
    ids[:, 5], ids[:, 6:22] = IMAGE_START, IMAGE
    models = [build(config, name, AutoModelForImageTextToText) for name in ("flash_scores", "eager")]
    for model in models:  # Gemma 3 starts with a projection of zeros, which `build` redraws
        assert all(parameter.any() for name, parameter in model.named_parameters() if "projection" in name)
    return models, inputs | {kinds: (ids == IMAGE).long()}


@pytest.mark.parametrize("make", [gemma3, qwen_vl])
def test_an_image_in_the_prompt(make):
    models, inputs = with_an_image(make)
    ours, eager = (model(**inputs, output_attentions=True) for model in models)
    real = inputs["attention_mask"].bool()
    assert_close(ours.logits[real], eager.logits[real], 1e-4)
    assert_same_maps(ours.attentions, eager.attentions, real, 1e-4)
    assert bool(ours.attentions[1].triu(1).any()) == (make is gemma3)  # its image tokens see each other
    assert ours.attentions[1]._held.node.logits.mask[3:5] == (None, None)
    assert torch.equal(*(generate(model, inputs).sequences for model in models))


def test_the_dict_form_chooses_for_each_tower():
    (_, eager), inputs = with_an_image(gemma3)
    choice = {"text_config": "flash_scores", "vision_config": "sdpa"}
    model = build(eager.config, choice, AutoModelForImageTextToText)
    with hfa.record(model, hfa.entropy) as results:
        ours = model(**inputs, output_attentions=True)
    assert list(results) == [f"model.language_model.layers.{layer}.self_attn" for layer in range(2)]
    assert_same_maps(
        ours.attentions, eager(**inputs, output_attentions=True).attentions, inputs["attention_mask"], 1e-4
    )


@pytest.mark.filterwarnings("ignore:FalconForCausalLM computes attention in its own code")
def test_alibi():
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config, inputs = AutoConfig.for_model("falcon", alibi=True, **sizes), batch(side="right")
    ours, eager = (build(config, name)(**inputs, output_attentions=True) for name in ("flash_scores", "eager"))
    assert_close(ours.logits, eager.logits)
    assert_close(ours.attentions[1], eager.attentions[1])


def test_a_quantized_cache_whose_old_keys_change_as_it_fills():
    class Rounding(cache_utils.QuantizedLayer):
        def _quantize(self, tensor, axis):
            return (tensor * 4).round()

        def _dequantize(self, q_tensor):
            return q_tensor / 4

    outputs = []
    for model in pair():
        cache = transformers.Cache(layers=[Rounding(residual_length=3) for _ in range(2)])
        outputs.append(generate(model, batch(padding=0), 8, past_key_values=cache))
    for ours, eager in zip(*(output.attentions for output in outputs), strict=True):
        assert_same_maps(ours, eager)


@pytest.fixture(scope="module")
def whisper():
    name = "openai/whisper-tiny"
    with wave.open(str(Path(__file__).parents[2] / "examples/speech.wav")) as file:
        audio = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    inputs = extractor(audio, sampling_rate=16000, return_tensors="pt", return_attention_mask=True)
    load = transformers.WhisperForConditionalGeneration.from_pretrained
    return [load(name, attn_implementation=each) for each in ("flash_scores", "eager")], inputs


@torch.no_grad()
def test_whisper_matches_eager(whisper):
    models, inputs = whisper
    tokens = torch.tensor([[50258, 50259, 50359, 50363, 440, 1702, 6292]])
    ours, eager = (model(inputs.input_features, decoder_input_ids=tokens, output_attentions=True) for model in models)
    assert_close(ours.logits, eager.logits, 1e-4)
    for kind in ("encoder_attentions", "decoder_attentions", "cross_attentions"):
        assert_same_maps(ours[kind], eager[kind], tolerance=1e-4)


@pytest.mark.parametrize("beams", [1, 2])
def test_whisper_s_word_timestamps(whisper, beams):
    models, inputs = whisper
    options = {"language": "en", "return_token_timestamps": True, "return_dict_in_generate": True, "num_beams": beams}
    ours, eager = (model.generate(**inputs, **options) for model in models)
    assert torch.equal(ours["sequences"], eager["sequences"]) and eager["token_timestamps"].unique().numel() > 5
    assert torch.equal(ours["token_timestamps"], eager["token_timestamps"])
    assert eager["encoder_attentions"] and not ours.get("encoder_attentions")
    assert isinstance(ours["cross_attentions"][1][0], hfa.AttentionMap)
    assert models[0].config._attn_implementation == "flash_scores"


@torch.no_grad()
def test_esms_contacts_need_no_more_than_one_plane(monkeypatch):
    options = {"position_embedding_type": "rotary", "mask_token_id": 3, "eos_token_id": 2}
    config, protein = config_of("esm", **options), torch.randint(4, 24, (1, 300))
    model, eager = (build(config, name, AutoModelForMaskedLM) for name in ("flash_scores", "eager"))
    monkeypatch.setenv("HF_ATTN_SCORES_DENSE_LIMIT", "1MiB")  # a plane takes a third of that
    assert_close(*(each.predict_contacts(protein, torch.ones_like(protein)) for each in (model, eager)), 1e-4)
