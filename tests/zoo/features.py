"""Checks `edit`, `record`'s layer numbers and `stitch` against eager. A refusal passes through as its exception."""

import torch

import hf_attn_scores as hfa

from .comparing import assert_recorded, assert_same_maps, assert_same_outputs
from .reference import NO_TOKEN, Hiding, call_behind, watching


def check_numbers(subject, model, results, stacks):
    """`results` hold every module's maps, which have been compared with eager's path by path."""
    with hfa.record(model, hfa.entropy, layers=[*stacks.main] or [0]) as chosen:
        subject.run(model, subject.inputs)
    assert list(chosen) == list(stacks.main.values())
    last = max(stacks.main)
    for number, path in (stacks.main | {-1: stacks.main[last]}).items():
        assert results[number] is results[path]
    for number in set(range(last + 2)) - set(stacks.main):
        assert number not in results


def _check_edit(subject, model, as_sdpa, stacks, generates, paths, tokens, **layers):
    """Hides two of `tokens`, named from either end. In a window of 6, the first is gone after one decoding step."""
    keys, positions, inputs = [tokens - 5, -2], [tokens - 5, tokens - 2], subject.padded_inputs
    if tokens < 5:  # the last stage of a pyramid
        keys, positions = [1], [1]

    with hfa.edit(model, keys=keys, **layers), hfa.record(model, lambda a: a) as results:
        ours = subject.run(model, inputs)
    assert paths, "Layers that flash_scores cannot see read these tokens, yet the edit was not refused."
    with watching(subject.eager, as_sdpa, Hiding(paths, positions), stacks.cross) as calls:
        eager = subject.run(subject.eager, inputs)
    assert_recorded(results, calls, inputs)
    assert_same_outputs(ours, eager, inputs)

    if generates:
        is_self = paths == list(stacks.main.values())
        with hfa.edit(model, keys=keys, queries=slice(-1, None) if is_self else None, **layers):
            ours = subject.generate(model)
        with watching(subject.eager, as_sdpa, Hiding(paths, positions, (tokens - 1) * is_self), stacks.cross):
            eager = subject.generate(subject.eager)
        assert_same_outputs(ours, eager, inputs)


def check_edit(subject, model, as_sdpa, stacks, generates):
    """Without `layers`, positions are those of the encoder's input if there is one, or else of the main stack."""
    if subject.has_decoder:
        # A token that is hidden from only one of the two still reaches the decoder.
        paths, tokens = stacks.encoder + stacks.cross if stacks.encoder else [], stacks.source_tokens
    else:
        paths, tokens = list(stacks.main.values()), stacks.tokens
    _check_edit(subject, model, as_sdpa, stacks, generates, paths, tokens)


def check_decoder_edit(subject, model, as_sdpa, stacks, generates):
    paths, numbers = list(stacks.main.values()), list(stacks.main) or [0]
    _check_edit(subject, model, as_sdpa, stacks, generates, paths, stacks.tokens, layers=numbers)


def _square(steps, calls, tokens):
    """One layer's steps at their true positions, or None if its rows or columns are not the sequence's tokens."""
    if not all(isinstance(step, torch.Tensor) for step in steps):
        return None
    square, done = steps[0].new_zeros(*steps[0].shape[:2], tokens, tokens), 0
    for end, step in enumerate(steps, tokens + 1 - len(steps)):
        call, (rows, columns) = call_behind(step, calls), step.shape[-2:]
        positions = call.positions[:columns] if call else torch.arange(columns)
        is_token = positions != NO_TOKEN
        # Without a cache, each step reads the whole sequence again. A layer's own code must show every token.
        if rows not in (end - done, end) or step[..., ~is_token].any() or not (call or columns == end):
            return None
        square[:, :, done:end, positions[is_token]] = step[:, :, done - end :, is_token]
        done = end
    return square


def _is_cross(entry, calls, stacks):
    call = call_behind(entry, calls) if isinstance(entry, torch.Tensor) else None
    return call is not None and call.path in stacks.cross


def check_stitch(subject, stacks, ours, eager):
    steps = eager.output.get("decoder_attentions") or eager.output.attentions or ()
    layers = [layer for layer in zip(*filter(None, steps)) if not _is_cross(layer[0], eager.calls, stacks)]
    squares = [_square(layer, eager.calls, eager.output.sequences.shape[1] - 1) for layer in layers]
    is_possible = squares and all(square is not None for square in squares)
    try:
        stitched = hfa.stitch(ours)
    except ValueError as error:
        assert not is_possible, f"Every row and column is a token, yet stitch refused: {error}"
        raise
    assert is_possible, "Some rows or columns are not tokens, yet stitch did not refuse."
    assert_same_maps(stitched, squares, subject.padded_inputs)
