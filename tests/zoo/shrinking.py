"""Small configs for any model type, made from its default one."""

import copy
import re

from transformers import AutoConfig, PreTrainedConfig

from .by_hand import BY_HAND, VOCABULARY

_DEPTH = re.compile(
    r"(num_|n_)?(hidden_|(speech_)?encoder_|decoder_|global_|spatial_|temporal_)?layers?|depth|.*_num_hidden_layers"
)
# Settings by which layers differ, other than a list with an entry for each.
_PATTERN = re.compile(r"att(n|ention)_layer|layer_(period|ind|ids)|interval|pattern|every|block_types")
# The first pattern that matches a setting's whole name gives its value.
_RULES = [
    (r".*vocab_size.*", VOCABULARY),
    (r"depths|num_layers_per_stack", 2),
    (r"num_query_tokens|latent_query_num|mm_tokens_per_image|resampler_n_latents|num_frames|frames_per_clip", 4),
    (r"num_queries|num_detection_tokens", 11),
    (r"max_source_positions", 24),
    (r"conv_dim|num_conv_pos_embeddings|hidden_sizes|encoder_in_channels", 16),
    (r"(out|text|vision|audio|encoder|projector|projection|output)_(hidden_|output_)?(size|dim)", 64),
    (r"decoder_in_channels", 64),
    (r"qk_rope_head_dim|rotary_dim", 8),
    (r"v_head_dim", 24),
    (r"mamba_(n_|num_)heads|mamba_chunk_size|chunk_size", 8),
    (r"mamba_d_ssm", 128),
    (r".*head_dim|(mamba_)?d_(kv|head|state)|kv_channels|.*lora_rank|.*state_size|hidden_size_per_layer_input", 16),
    (r"hidden_size|d_model|n_embe?d|(word_|input_|output_)?emb(ed|edding)?_(proj_)?(dim|size)|dim|lru_width", 64),
    (r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_?ff|dim_ff|[nd]_inner|hidden_dim", 48),
    (r"(mamba_)?n_groups?|topk_group|indexer_kv_heads", 1),
    (r"num_experts_per_tok(en)?|moe_(top)?k|top_k_experts|o_groups|index_kpool", 2),
    (r"(en|de)coder_num_key_value_heads", 4),
    (r".*(key_value|kv|kv_n)_heads", 2),
    (r".*_heads?|(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num", 4),
    (r"sliding_window(_size)?|attention_(chunk|window)_size|local_attention|index_topk", 6),
]
_INSTEAD_OF_NONE = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "num_key_value_heads"), 4),
    **{"num_experts_per_tok": 2, "n_shared_experts": 1, "head_dim": 16},
}
_DERIVED = ("qk_head_dim", "per_layer_config", "transformers_version", "output_attentions", "stage_names")


def _small_value(name, value):
    if isinstance(value, list | tuple) and value and all(type(each) is int for each in value):
        return [_small_value(name, each) for each in value]
    if type(value) is not int or value <= 0:
        return _INSTEAD_OF_NONE.get(name) if value is None else value
    if re.search(r"token_(id|index)$", name):
        return value if value < VOCABULARY else VOCABULARY - 1 - value % 50
    return next((small for pattern, small in _RULES if re.fullmatch(pattern, name)), value)


def _fewer_layers(settings, depth):
    """Two layers show as much as more do, if all are alike. Otherwise the last one kept is of a new kind, if any is."""
    depths = {name: value for name, value in settings.items() if _DEPTH.fullmatch(name) and type(value) is int}
    lists = {name: value for name, value in settings.items() if type(value) is list and len(value) in depths.values()}
    kinds = list(zip(*(value for name, value in lists.items() if "mlp" not in name)))
    has_pattern = any(value and _PATTERN.search(name) for name, value in settings.items())
    if not has_pattern and all(kind == kinds[0] for kind in kinds):
        depth = min(depth, 2)
    last = next((number for number, kind in enumerate(kinds) if kind not in kinds[: depth - 1]), -1)
    fewer = {name: [*value[: depth - 1], value[last]] for name, value in lists.items() if len(value) > depth}
    fewer |= {name: min(value, depth) for name, value in depths.items()}
    fewer |= {"num_kv_shared_layers": 0} if "num_kv_shared_layers" in settings else {}
    return fewer | ({"out_features": None, "out_indices": None} if depths and "out_features" in settings else {})


def _smaller_image(settings):
    """Four patches a side."""
    patch, side = (settings.get(name) for name in ("patch_size", "image_size"))
    if not (patch and side):
        return {"image_size": 64} if side and "patch_sizes" in settings else {}
    patch = patch if type(patch) is int else patch[-1]
    return {"image_size": 4 * patch if type(side) is int else [4 * patch] * 2}


def _settings(config, depth):
    saved = config.to_dict()
    settings = {name: _small_value(name, value) for name, value in saved.items()}
    for name in saved:
        if isinstance(vars(config).get(name), PreTrainedConfig):
            settings[name] = _settings(vars(config)[name], depth)
    if saved.get("num_key_value_heads", -1) == saved.get("num_attention_heads"):  # it may not know of grouped heads
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if saved.get("kv_lora_rank") and saved.get("head_dim") == saved.get("qk_rope_head_dim", 0):
        settings["head_dim"] = settings["qk_rope_head_dim"]
    if "image_grid_pinpoints" in saved:
        side = settings["vision_config"]["image_size"]
        settings["image_grid_pinpoints"] = [[side, 2 * side]]
    settings |= _smaller_image(settings) | (_fewer_layers(settings, depth) if depth else {})
    return {name: value for name, value in settings.items() if name not in _DERIVED}


def _merged(settings, changes):
    """A dict that names a model type replaces the old one."""
    if not (isinstance(settings, dict) and isinstance(changes, dict)) or "model_type" in changes:
        return copy.deepcopy(changes)
    return settings | {name: _merged(settings.get(name), value) for name, value in changes.items()}


def small_config(model_type, depth, **overrides):
    """`depth` is the most layers to keep. None keeps all, for models whose kinds of layer depend on it."""
    settings = _merged(_settings(AutoConfig.for_model(model_type), depth), BY_HAND.get(model_type, {}))
    settings.pop("model_type", None)
    return AutoConfig.for_model(
        model_type, **settings | {name: overrides[name] for name in overrides if name in settings}
    )
