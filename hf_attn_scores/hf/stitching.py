"""hf_attn_scores.stitch: the steps of `generate` as one square map for each layer."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..maps.expression import nodes
from ..maps.expression.cells import COLUMNS, PLANES, ROWS, Cells, simplify
from ..maps.expression.describing import origin_of
from ..maps.expression.nodes import Node
from ..maps.expression.origins import NO_TOKEN, LateOrigin, Origin, origin_of_pass
from ..maps.reading.lazy import Lazy
from ..maps.readouts import as_lazy
from ..maps.tensor import AttentionMap, wrap
from .placement import capacity_of

_Records = Sequence[Origin | None]

_INSTEAD = "To get every row, run the model once on output.sequences with output_attentions=True."
_THE_STEPS = "Read the steps themselves, output.attentions[step][layer]."
_LOST_KEYS = (
    "Layer {}'s cache lost keys during generate (it was cut, pruned or compressed), so the positions of its columns "
    "are unknown"
)


def stitch(output: Any) -> tuple[Tensor, ...]:
    """Joins the steps of `generate` into one square map for each layer, at absolute positions.

    It follows padding, beams, sliding windows and static caches. Rows after the end of a beam are zero. Only
    self-attention is joined: an encoder-decoder gives its decoder's, and layers of cross-attention are left out.

    Args:
        output: The result of ``model.generate(..., output_attentions=True, return_dict_in_generate=True)``.

    Returns:
        A map [B, H, T, T] for each layer, or a plain tensor where the steps were plain. Row and column t belong to
        ``output.sequences[:, t]``. The model never reads the last token, so T is one less than the sequences' length.
        A prompt that was given as embeddings is not in `sequences`, and comes first.

    Raises:
        ValueError: `output` has no attentions, or their positions cannot be known: after assisted decoding, chunked
            prefill or prompt tuning, or with a cache that was passed in or that lost keys.

    Example:
        >>> inputs = tokenizer("The capital of France is", return_tensors="pt")  # 5 tokens
        >>> output = model.generate(**inputs, max_new_tokens=3, output_attentions=True, return_dict_in_generate=True)
        >>> hfa.stitch(output)[12].shape
        torch.Size([1, 9, 7, 7])
    """
    steps, records = _steps_of(output)
    beams = output.get("beam_indices")
    if beams is not None:
        steps, records, beams = steps[: beams.shape[1]], records[: beams.shape[1]], beams.numpy(force=True)
        if beams.max() >= len(steps[0][0]):
            raise ValueError(
                f"These steps have been cut to fewer beams than were searched, as Whisper does. {_INSTEAD}"
            )
    ends = _positions_reached(steps)
    _check_rows_are_tokens(output, ends[-1], len(steps), records[0][0] is not None)
    layers = list(zip(zip(*steps), zip(*records)))
    for number, layer in enumerate(layers):
        _check_keys_are_tokens(number, *layer, ends, steps[0], _cache_of(output))
    return tuple(_stitch_layer(*layer, ends, beams) for layer in layers)


def _steps_of(output: Any) -> tuple[list[Sequence[Tensor]], list[_Records]]:
    """Each step's maps of self-attention, and their records."""
    steps = None
    if isinstance(output, Mapping) and "sequences" in output:
        steps = output.get("attentions") or output.get("decoder_attentions")
    if not steps or not steps[0] or any(layer is None for layer in steps[0]):
        raise ValueError(
            "`output` has no attentions from generate. Pass the result of model.generate(..., "
            'output_attentions=True, return_dict_in_generate=True), on a model loaded with "flash_scores".'
        )
    if not all(isinstance(each, Tensor) and each.dim() == 4 for step in steps for each in step):
        raise ValueError(f"This model's attentions are not maps [batch, heads, queries, keys]. {_THE_STEPS}")
    if any(_is_slice(step[0]) for step in steps):
        raise ValueError(
            "These attentions were sliced after the model made them, as a few models do, and assisted and "
            f"prompt-lookup decoding, where generate returns the wrong rows for some tokens. {_INSTEAD}"
        )
    recorded = ([(each, _record_of(each)) for each in step] for step in steps)
    kept = [[(each, record) for each, record in step if not _is_cross_attention(record)] for step in recorded]
    return [[each for each, _ in step] for step in kept], [[record for _, record in step] for step in kept]


def _record_of(attention: Tensor) -> Origin | None:
    """The map's layer and positions, as its layer recorded them. Eager's tensors have no record."""
    origin = origin_of(as_lazy(attention).node) if isinstance(attention, AttentionMap) else None
    return origin if origin is not None and all(origin.layers) else None


def _is_cross_attention(origin: Origin | None) -> bool:
    return origin is not None and all(layer and layer.is_cross for layer in origin.layers)


def _is_slice(attention: Tensor) -> bool:
    if isinstance(attention, AttentionMap):
        node = as_lazy(attention).node
        return isinstance(node, nodes.View) and node.shape[ROWS] != node.children[0].shape[ROWS]
    return attention.stride(1) > attention.shape[2] * attention.stride(2)


def _positions_reached(steps: Sequence[Sequence[Tensor]]) -> list[int]:
    """How many tokens the model has seen after each step."""
    ends = list(range(steps[0][0].shape[-2], steps[0][0].shape[-2] + len(steps)))
    for number, (step, end) in enumerate(zip(steps, ends)):
        if step[0].shape[-2] not in (1, end):  # without a cache, every step reads the whole sequence again
            raise ValueError(f"Step {number} has {step[0].shape[-2]} rows, so its positions are unknown. {_INSTEAD}")
    return ends


def _cache_of(output: Any) -> Any:
    cache = next((value for value in output.values() if hasattr(value, "get_seq_length")), None)
    return getattr(cache, "self_attention_cache", cache)


def _check_keys_are_tokens(
    number: int, layer: Sequence[Tensor], records: _Records, ends: list[int], prompt: Sequence[Tensor], cache: Any
) -> None:
    """Raises unless each step of one layer has the latest tokens for its keys, with none left out between them."""
    origins = [origin for origin in records if origin is not None]
    if len(origins) < len(layer):
        if not _seems_to_have_kept_its_keys(number, layer, ends, prompt, cache):
            unless = "" if cache is not None else "If it only has a sliding window, keep past_key_values in `output`. "
            other = "or else it is of another kind, such as cross-attention or linear attention"
            raise ValueError(f"{_LOST_KEYS.format(number)}, {other}. {unless}{_THE_STEPS}")
        return
    unseen = {int(origin.rows[-1]) + 1 - end for origin, end in zip(origins, ends)}
    if len(unseen) > 1 or not all(_ends_on_its_own_key(origin) for origin in origins):
        raise ValueError(f"{_LOST_KEYS.format(number)}. {_THE_STEPS}")
    if unseen != {0}:
        raise ValueError(
            f"The model had read {unseen.pop()} positions that generate returned no rows for, as with prefix tuning, "
            f"a cache that was passed in, or a prompt of embeddings that was read in parts. {_THE_STEPS}"
        )


def _ends_on_its_own_key(origin: Origin) -> bool:
    tokens = origin.columns[origin.columns != NO_TOKEN]
    return len(tokens) > 0 and tokens[0] >= 0 and tokens[-1] == origin.rows[-1] and bool((np.diff(tokens) == 1).all())


def _seems_to_have_kept_its_keys(
    number: int, layer: Sequence[Tensor], ends: list[int], prompt: Sequence[Tensor], cache: Any
) -> bool:
    """A step with no record does not say which keys it had, so only a sliding window can explain fewer than tokens."""
    counts = [min(step.shape[3], end) for step, end in zip(layer, ends)]
    is_whole, window = counts == ends and not _was_packed_down(layer[-1], ends[-1], cache), counts[-1]
    is_a_window = window < ends[-1] and counts == [ends[0], *(min(window, end) for end in ends[1:])]
    return is_whole or (is_a_window and _slides(window, number, prompt, cache))


def _was_packed_down(last_step: Tensor, end: int, cache: Any) -> bool:
    """Whether a static cache was pruned. It keeps its size, but the last token's own key is then not in its column."""
    # Neither sign is proof alone: a later call may have reused the cache, and a sparse layer may pass over that key.
    lengths = [layer.get_seq_length() for layer in _layers_with_keys(cache)]
    return last_step.shape[2] == 1 and min(lengths, default=0) < end and not last_step[:, :, -1, end - 1].any()


def _layers_with_keys(cache: Any) -> list[Any]:
    return [layer for layer in getattr(cache, "layers", ()) if getattr(layer, "keys", None) is not None]


def _slides(window: int, number: int, prompt: Sequence[Tensor], cache: Any) -> bool:
    """Whether layer `number` has this window, judging by its cache, or else by the last row of the prompt."""
    if layers := _layers_with_keys(cache):
        candidates = [layers[number]] if len(layers) == len(prompt) else layers  # some layers may share a cache
        return any(each.is_sliding and capacity_of(each) == window for each in candidates)
    is_seen = prompt[number][:, :, -1, : prompt[number].shape[2]].amax((0, 1)) > 0
    return len(is_seen) > window and bool(is_seen[-window]) and not is_seen[:-window].any()


def _check_rows_are_tokens(output: Any, rows: int, steps: int, has_record: bool) -> None:
    """Raises unless the steps have one row for each token that the model read."""
    tokens = output["sequences"].shape[1] - 1
    if tokens + 1 == steps and rows > tokens:  # the prompt was given as embeddings, so a record or the cache must tell
        cache = _cache_of(output) if output.get("beam_indices") is None and not has_record else None
        tokens = rows if cache is None else max(rows, int(cache.get_seq_length()))
    if rows > tokens:
        raise ValueError(
            f"The model read {rows - tokens} positions that output.sequences does not have, such as the virtual tokens "
            f"of prompt tuning, so rows cannot be matched with tokens. {_INSTEAD}"
        )
    if rows < tokens:
        raise ValueError(
            f"generate returned rows for {rows} tokens, but the model read {tokens}. It drops the earlier rows with "
            f"prefill_chunk_size, and never makes those of a cache that was passed in. {_INSTEAD}"
        )


def _stitch_layer(steps: Sequence[Tensor], records: _Records, ends: list[int], beams: np.ndarray | None) -> Tensor:
    """Stacks one layer's steps, each padded with zeros to the full width."""
    heads, total, parts = steps[0].shape[1], ends[-1], []
    for number, (step, (done, end)) in enumerate(zip(steps, itertools.pairwise([0, *ends]))):
        node = as_lazy(_own_rows(step, records[number], end - done, end)).node
        if beams is not None:
            node = _follow_beams(node, beams[:, number], heads)
        # A sliding cache holds the latest keys, oldest first.
        parts.append(nodes.with_zero_columns(node, end - node.shape[COLUMNS], total - end))
    node = nodes.concat(parts, ROWS)
    if len(parts) > 1:
        node.origin = _stitched_origin(records[0], parts[0], (node.shape[PLANES] // heads, heads, total, total))
    lazy = Lazy.of_planes(node, (node.shape[PLANES] // heads, heads))
    return wrap(lazy) if isinstance(steps[0], AttentionMap) else lazy.dense()


def _stitched_origin(first: Origin | None, prompt: Node, shape: tuple[int, int, int, int]) -> LateOrigin | None:
    """Batch items are those of `output.sequences`. The heads are the first step's, which may be a slice."""
    if first is None or first.layers != first.layers[:1] * len(first.layers):
        return None
    heads = np.tile(first.heads[: shape[1]], shape[0])
    origin = origin_of_pass(shape, first.layers[0])._replace(heads=heads, is_shares=first.is_shares)
    padding = (origin_of(prompt, with_padding=True) or origin).padding
    return lambda: origin._replace(padding=padding)


def _own_rows(step: Tensor, origin: Origin | None, rows: int, end: int) -> Tensor:
    """The rows that a step added, without the unused slots of a static cache."""
    tokens = min(step.shape[3], end) if origin is None else int((origin.columns != NO_TOKEN).sum())
    if step.shape[3] > tokens and step[:, :, -1:, tokens:].amax() > 0:  # a static cache's unused slots are zero
        raise ValueError(
            "A step attends to keys that are not among the tokens so far, so its columns are not token positions, as "
            f"with compressed keys, cross-attention, prefix tuning, or embeddings that were read in parts. {_THE_STEPS}"
        )
    return step if step.shape[2:] == (rows, tokens) else step[:, :, -rows:, :tokens]


def _follow_beams(node: Node, beams: np.ndarray, heads: int) -> Node:
    """Puts a step's planes in the final order of the beams.

    `generate` leaves each step in its own order, and gives a finished beam the index -1.
    """
    if (beams < 0).any():
        node = nodes.concat([node, nodes.zeros((heads, *node.shape[1:]), node)], PLANES)
    planes = (beams.astype(np.int64)[:, None] * heads + np.arange(heads)) % node.shape[PLANES]
    return nodes.view(node, Cells.all(node.shape).along(PLANES, simplify(planes.ravel())))
