"""Small random models, each beside its eager twin."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM

import hf_attn_scores as hfa
from hf_attn_scores.hf import layer_state
from hf_attn_scores.maps.expression import trees

from .oracle import assert_close

_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1 << 18,
}
_ENCODER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_SIZES = {
    "gpt_oss": {
        **_DECODER,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "sliding_window": 4,
        "max_position_embeddings": 131072,
    },
    "mistral": {**_DECODER, "sliding_window": 4},
    "gemma2": {**_DECODER, "sliding_window": 4, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "bert": _ENCODER,
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
}
_AUTO = {"bert": AutoModelForMaskedLM, "t5": AutoModelForSeq2SeqLM}
VOCABULARY = 64


def config_of(kind, **overrides):
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    return AutoConfig.for_model(kind, **{**tokens, **_SIZES.get(kind, _DECODER), **overrides})


def build(config, implementation="flash_scores", auto=None):
    torch.manual_seed(0)
    auto = auto or _AUTO.get(config.model_type, AutoModelForCausalLM)
    model = auto.from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32)
    with torch.no_grad():  # the usual initial weights give near-uniform attention, which would hide errors
        for name, parameter in model.named_parameters():
            if "sink" in name:
                parameter.normal_()
            elif parameter.dim() == 2 and "embed" not in name and parameter.is_floating_point():
                parameter.normal_(0, max(parameter.shape) ** -0.5)
    return model.eval()


def small(kind="llama", implementation="flash_scores", **overrides):
    return build(config_of(kind, **overrides), implementation)


def pair(kind="llama", **overrides):
    return small(kind, **overrides), small(kind, "eager", **overrides)


def batch(tokens=12, padding=3, side="left"):
    """Two sequences, of which the first is padded."""
    ids = torch.randint(2, VOCABULARY, (2, tokens), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(ids)
    mask[0, slice(0, padding) if side == "left" else slice(tokens - padding, None)] = 0
    return {"input_ids": ids * mask, "attention_mask": mask}


def assert_same_maps(ours, eager, real=None, tolerance=1e-5):
    """`real` [B, Q] marks the rows to compare."""
    assert len(ours) == len(eager) > 0
    for lazy, dense in zip(ours, eager):
        assert isinstance(lazy, hfa.AttentionMap) and (lazy.shape, lazy.dtype) == (dense.shape, dense.dtype)
        rows = slice(None) if real is None else real.bool()
        assert_close(lazy.dense().transpose(1, 2)[rows], dense.transpose(1, 2)[rows], tolerance)


def generate(model, inputs, steps=4, **options):
    options = {"do_sample": False, "output_attentions": True, "return_dict_in_generate": True, **options}
    return model.generate(**inputs, max_new_tokens=steps, **options)


def held_bytes(maps):
    storages = [tensor.untyped_storage() for a in maps for tensor in trees.tensors_of(a._held.node)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def is_listened_to():
    return any(state.listeners for state in list(layer_state._states.values()))
