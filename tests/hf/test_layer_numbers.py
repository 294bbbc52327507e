"""A layer's number means the decoder's self-attention, whatever else a model holds, or it is refused."""

import pytest
import torch
import transformers as T
from peft import AdaptionPromptConfig, get_peft_model
from torch import nn

import hf_attn_scores as hfa

from ..support.models import batch, generate, small
from ..support.oracle import assert_close

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
EYE = {**SMALL, "image_size": 32, "patch_size": 8}
SEQ2SEQ = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
SEQ2SEQ |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
DAVIT = {"embed_dim": [8] * 4, "depths": [1] * 4, "num_heads": [2] * 4, "num_groups": [2] * 4, "projection_dim": 32}
TOKENS = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
IDS = batch()["input_ids"][1:]


def built(kind, config, implementation="flash_scores"):
    torch.manual_seed(0)
    return kind._from_config(config, attn_implementation=implementation).eval()


def idefics():
    config = T.IdeficsConfig(vision_config={**EYE, "embed_dim": 32}, use_resampler=True, **SMALL, **TOKENS)
    return built(T.IdeficsForVisionText2Text, config)


def florence():
    config = T.Florence2Config(text_config={"model_type": "bart", **SEQ2SEQ, **TOKENS}, vision_config=DAVIT)
    return built(T.Florence2ForConditionalGeneration, config)


def detr():
    backbone = T.ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"])
    return built(T.DetrForObjectDetection, T.DetrConfig(backbone_config=backbone, **SEQ2SEQ))


def mllama(implementation="flash_scores"):
    eye = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_global_layers": 1, "image_size": 32}
    eye |= {"attention_heads": 4, "patch_size": 8, "intermediate_layers_indices": [0], "vision_output_dim": 64}
    eye |= {"max_num_tiles": 1, "supported_aspect_ratios": [[1, 1]]}
    text = {**SMALL, **TOKENS, "num_hidden_layers": 3, "num_key_value_heads": 2, "cross_attention_layers": [1]}
    config = T.MllamaConfig(vision_config=eye, text_config=text, image_token_index=99)
    return built(T.MllamaForConditionalGeneration, config, implementation)


def in_a_wrapper():
    return nn.ModuleDict({"cross_encoder": small("bert")})


@pytest.mark.parametrize(
    ("make", "path"),
    [
        (idefics, "model.layers.0.self_attn"),
        (florence, "model.language_model.decoder.layers.0.self_attn"),
        (detr, "model.decoder.layers.0.self_attn"),
        (mllama, "model.language_model.layers.0.self_attn"),
        (in_a_wrapper, "cross_encoder.bert.encoder.layer.0.attention.self"),
    ],
)
def test_layer_0_is_the_decoder_s(make, path):
    with hfa.record(make(), hfa.entropy, layers=[0]) as results:
        assert list(results) == [path]


def test_a_number_that_could_mean_another_stack_is_refused_with_the_paths():
    model = nn.ModuleDict({"teacher": small(), "student": small()})
    reason = r"2 stacks.*'teacher\.model\.layers\.0\.self_attn', 'student\.model\.layers\.0\.self_attn'"
    for block in (hfa.record(model, hfa.entropy, [0]), hfa.edit(model, heads=[(0, 1)]), hfa.edit(model, keys=[1])):
        with pytest.raises(ValueError, match=reason), block:
            pass
    with hfa.record(model, hfa.entropy) as results, pytest.raises(KeyError, match=reason):
        assert results[next(iter(results))] == [] and 0 not in results
        results[0]


@torch.no_grad()
def test_an_encoder_s_keys_are_not_hidden_in_the_vision_tower_before_it():
    model = florence()
    with hfa.edit(model, keys=[1]), hfa.record(model, lambda a: bool(a[..., 1].any())) as seen:
        model.model.vision_tower(torch.randn(1, 3, 64, 64))
        model(input_ids=IDS, decoder_input_ids=IDS[:, :4])
    edited = {path for path, results in seen.items() if results == [False]}
    assert edited == {path for path in seen if ".encoder." in path or "encoder_attn" in path} and len(edited) == 4


@torch.no_grad()
def test_cross_attention_that_comes_first_in_its_block_knows_its_queries():
    model, path = idefics(), "model.gated_cross_attn_layers.0.cross_attn"
    picture = {"pixel_values": torch.randn(1, 1, 3, 32, 32), "image_attention_mask": torch.ones(1, 12, 1).bool()}
    with hfa.edit(model, queries=[13], layers=path), hfa.record(model, lambda a: bool(a.any()), path) as seen:
        generate(model, {"input_ids": IDS, **picture}, min_new_tokens=4)
    assert seen[path] == [True, True, False, True]


@torch.no_grad()
def test_stitch_leaves_out_layers_of_cross_attention():
    def ones(*shape):
        return torch.ones(shape, dtype=torch.long)

    picture = {"pixel_values": torch.randn(1, 1, 1, 3, 32, 32), "aspect_ratio_ids": ones(1, 1)}
    picture |= {"aspect_ratio_mask": ones(1, 1, 1)}
    prompt = {"input_ids": torch.tensor([[99, 5, 6, 7, 8]]), "cross_attention_mask": ones(1, 5, 1, 1), **picture}
    output, eager = generate(mllama(), prompt, 3, min_new_tokens=3), mllama("eager")
    whole = eager(output.sequences[:, :-1], cross_attention_mask=ones(1, 7, 1, 1), **picture, output_attentions=True)
    for ours, theirs in zip(hfa.stitch(output), whole.attentions[::2], strict=True):
        assert_close(ours, theirs)
    with pytest.raises(ValueError, match="cross-attention"):
        hfa.stitch(generate(eager, prompt, 3, min_new_tokens=3))


def test_a_number_means_the_decoder_where_that_attends_in_its_own_code():
    model = built(T.GitForCausalLM, T.GitConfig(vision_config=EYE, **SMALL, **TOKENS))
    with hfa.record(model, layers=[0]) as maps:
        model(IDS)
    assert list(maps) == ["git.encoder.layer.0.attention.self"]


def test_an_adapter_that_attends_beside_a_layer_does_not_take_its_number():
    model = get_peft_model(small(), AdaptionPromptConfig(adapter_len=3, adapter_layers=2, task_type="CAUSAL_LM"))
    with hfa.record(model) as maps:
        model(IDS)
    assert maps[1][0].shape[2:] == (IDS.shape[1],) * 2
