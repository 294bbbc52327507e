"""A batch of two for any model: its text, with the placeholders and masks that its images or sounds need."""

import contextlib
import inspect

import torch

from .kinds import TEXT_KINDS
from .media import layouts

# No other sequence in a model is as long, and each is longer than a sliding window.
_TOKENS, _DECODER_TOKENS = 19, 13
_PADDING, _FIRST_PLACEHOLDER = 3, 5
# Clear of the special tokens. No id comes twice, so a key tells which token it belongs to.
_IDS = 110 + torch.randperm(120, generator=torch.Generator().manual_seed(1)).view(2, -1)
_SOURCE, _TARGET, UNUSED_IDS = _IDS.split([_TOKENS, _DECODER_TOKENS, 60 - _TOKENS - _DECODER_TOKENS], 1)
_TARGET[:, 0] = _TARGET[0, 0]  # `generate` starts every sequence with one token


def _parameters(function):
    return inspect.signature(function).parameters


def _token_id(config, *stems):
    ids = (getattr(config, f"{stem}_token_{end}", None) for stem in stems for end in ("id", "index"))
    return next((each for each in ids if each is not None), None)


def _placeholder_counts(model, medium, media):
    """How many tokens may stand for one image or sound, the likeliest first."""
    with contextlib.suppress(Exception):
        name = f"get_{medium}_features"
        encode = getattr(model, name, None) or getattr(model.base_model, name)
        given = {key: value for key, value in media.items() if key in _parameters(encode)} or media
        features = encode(**given, return_dict=True).pooler_output
        features = features if isinstance(features, torch.Tensor) else torch.cat(list(features))
        yield features[..., 0].numel() // 2
    yield from (4, 16, 12, 6)


def _with_placeholders(config, medium, count):
    """The ids, and where the image or sound goes."""
    token = _token_id(config, medium, "video")
    middle = torch.full((2, count), token) if token is not None else UNUSED_IDS[:, -count:]
    ids = torch.cat([_SOURCE[:, :_FIRST_PLACEHOLDER], middle, _SOURCE[:, _FIRST_PLACEHOLDER:]], 1)
    if (start := _token_id(config, "vision_start")) is not None:
        ids[:, _FIRST_PLACEHOLDER - 1] = start
    is_medium = torch.zeros_like(ids)
    is_medium[:, _FIRST_PLACEHOLDER : _FIRST_PLACEHOLDER + count] = 1
    return ids, is_medium


def _prompts(kind, model, media):
    medium = "audio" if kind == "audio" else "image"
    for count in _placeholder_counts(model, medium, media):
        ids, is_medium = _with_placeholders(model.config, medium, count)
        tokens = ids.shape[1]
        yield {
            "input_ids": ids,
            **dict.fromkeys(("token_type_ids", "mm_token_type_ids", "image_embeds_position_mask"), is_medium),
            "image_attention_mask": torch.ones(2, tokens, 1, dtype=torch.bool),
            "cross_attention_mask": torch.ones(2, tokens, 1, 2, dtype=torch.long),
            "qformer_input_ids": _SOURCE[:, :3],
        }


def candidates(kind, model):
    """Inputs that the model may take, the likeliest first."""
    names = _parameters(model.forward)
    has_decoder = kind != "causal" and model.config.is_encoder_decoder
    target = {"decoder_input_ids": _TARGET} if has_decoder and "decoder_input_ids" in names else {}
    if kind in TEXT_KINDS:
        yield {"input_ids": _SOURCE, **target}
        return
    for media in layouts(kind, model.config, names):
        if "input_ids" not in names or (target and kind == "audio"):
            yield media | target
        elif kind == "CLIP-like":
            yield media | {"input_ids": _SOURCE}
        else:
            for prompt in _prompts(kind, model, media):
                yield media | target | {name: value for name, value in prompt.items() if name in names}


def text_name(inputs):
    """Which input holds the tokens of the decoder, or else of the only text, if any does."""
    return next((name for name in ("decoder_input_ids", "input_ids") if name in inputs), None)


def padded(inputs, side):
    """The same, with the first sequence's `input_ids` padded."""
    if "input_ids" not in inputs:
        return inputs
    mask = torch.ones_like(inputs["input_ids"])
    mask[0, slice(0, _PADDING) if side == "left" else slice(-_PADDING, None)] = 0
    return inputs | {"input_ids": inputs["input_ids"] * mask, "attention_mask": mask}
