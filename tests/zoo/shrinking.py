"""Small configs for any model type, made from its default one."""

import re

from transformers import AutoConfig, PreTrainedConfig

VOCABULARY = 300
_DEPTH = re.compile(r"(num_|n_)?(hidden_|decoder_|encoder_)?layers?")
# The first pattern that matches a setting's whole name gives its value.
_RULES = [
    (r".*vocab_size.*", VOCABULARY),
    (r"qk_rope_head_dim|rotary_dim", 8),
    (r"v_head_dim", 24),
    (r"mamba_(n_|num_)heads|mamba_chunk_size|chunk_size", 8),
    (r"mamba_d_ssm", 128),
    (r".*head_dim|(mamba_)?d_(kv|head|state)|kv_channels|.*lora_rank|.*state_size|hidden_size_per_layer_input", 16),
    (r"hidden_size|d_model|n_embe?d|(word_|input_|output_)?emb(ed|edding)?_(proj_)?(dim|size)|dim|lru_width", 64),
    (r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_?ff|dim_ff|[nd]_inner|hidden_dim", 48),
    (r"(mamba_)?n_groups?|topk_group", 1),
    (r"num_experts_per_tok(en)?|moe_(top)?k|top_k_experts|o_groups", 2),
    (r".*(key_value|kv|kv_n)_heads", 2),
    (r".*_heads?|(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num", 4),
    (r"sliding_window(_size)?|attention_(chunk|window)_size|local_attention|index_topk", 6),
]
_INSTEAD_OF_NONE = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "num_key_value_heads"), 4),
    **{"num_experts_per_tok": 2, "n_shared_experts": 1, "head_dim": 16},
}
_BY_HAND = {
    "bamba": {"attn_layer_indices": [1]},
    "blenderbot": {"encoder_no_repeat_ngram_size": 0, "decoder_layers": 2},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}, "ffn_config": {"ffn_hidden_size": 64}},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 0, "mask_token_id": 1},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "t5": {"decoder_start_token_id": 0},
    "xmod": {"default_language": "en_XX"},
}


def _small_value(name, value):
    if isinstance(value, list) and value and all(type(each) is int for each in value):
        return [_small_value(name, each) for each in value]
    if type(value) is not int or value <= 0:
        return _INSTEAD_OF_NONE.get(name) if value is None else value
    if re.search(r"token_(id|index)$", name):
        return value if value < VOCABULARY else VOCABULARY - 1 - value % 50
    return next((small for pattern, small in _RULES if re.fullmatch(pattern, name)), value)


def _settings(config, depth):
    saved = config.to_dict()
    settings = {name: _small_value(name, value) for name, value in saved.items()}
    for name in saved:
        if isinstance(vars(config).get(name), PreTrainedConfig):
            settings[name] = _settings(vars(config)[name], depth)
    if saved.get("num_key_value_heads") == saved.get("num_attention_heads", 0):  # it may not know of grouped heads
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if saved.get("kv_lora_rank") and saved.get("head_dim") == saved.get("qk_rope_head_dim", 0):
        settings["head_dim"] = settings["qk_rope_head_dim"]
    depths = {name: value for name, value in saved.items() if _DEPTH.fullmatch(name) and type(value) is int}
    if depth:
        for name, value in settings.items():
            if isinstance(value, list) and len(value) in depths.values():
                settings[name] = value[: depth - 1] + value[-1:] if len(value) > depth else value
        settings |= {name: min(value, depth) for name, value in depths.items()}
        settings |= {"num_kv_shared_layers": 0} if "num_kv_shared_layers" in saved else {}
    derived = ("qk_head_dim", "per_layer_config", "transformers_version", "output_attentions")
    return {name: value for name, value in settings.items() if name not in derived}


def small_config(model_type, depth, **overrides):
    """`depth` None keeps every layer, for models whose kinds of layer depend on it."""
    settings = _settings(AutoConfig.for_model(model_type), depth) | _BY_HAND.get(model_type, {})
    settings.pop("model_type", None)
    return AutoConfig.for_model(
        model_type, **settings | {name: overrides[name] for name in overrides if name in settings}
    )
