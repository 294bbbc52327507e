"""Compares our outputs and maps with eager's, within one tolerance."""

from collections.abc import Mapping

import torch

import hf_attn_scores as hfa

from ..support.oracle import assert_close
from .subjects import NEW_TOKENS, prediction

TOLERANCE = 1e-4


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def named(output, ending):
    """The output's entries whose names end so, and those of each tower's output within it."""
    for name, value in output.items():
        if isinstance(value, Mapping):
            yield from named(value, ending)
        elif name.endswith(ending):
            yield value


def maps_of(output):
    return _tensors(list(named(output, "attentions")))


def _real_rows(tensor, axis, inputs):
    """Leaves out the text's rows of padding, which are fully masked or read rows that were."""
    real = inputs.get("attention_mask")
    if real is None or tensor.dim() <= axis or tensor.shape[0] != 2:
        return tensor
    generated = tensor.shape[axis] - real.shape[1]
    if generated not in range(NEW_TOKENS):  # another tower's rows, or one step's
        return tensor
    return tensor.movedim(axis, 1)[torch.nn.functional.pad(real, (0, generated), value=1).bool()]


def _assert_close(ours, eager):
    if not torch.allclose(ours, eager, TOLERANCE, TOLERANCE):  # which takes a tenth of the time
        assert_close(ours, eager, TOLERANCE)


def assert_same_maps(ours, eager, inputs):
    assert [(a.shape, a.dtype) for a in ours] == [(a.shape, a.dtype) for a in eager]
    for lazy, dense in zip(ours, eager):
        values = lazy.dense() if isinstance(lazy, hfa.AttentionMap) else lazy
        _assert_close(_real_rows(values, 2, inputs), _real_rows(dense, 2, inputs))


def _outline(output):
    """The names of the outputs in order, and which layers have no map."""
    return list(output), [[a is None for a in maps] for maps in named(output, "attentions")]


def assert_same_predictions(ours, eager, inputs):
    if "sequences" in eager:
        logits = [torch.stack(output.logits) for output in (ours, eager)]
    else:
        logits = [_real_rows(prediction(output), 1, inputs) for output in (ours, eager)]
    assert logits[0].shape == logits[1].shape
    _assert_close(*logits)


def assert_same_outputs(ours, eager, inputs):
    """For a forward pass or for `generate`."""
    assert _outline(ours) == _outline(eager)
    assert_same_predictions(ours, eager, inputs)
    assert_same_maps(maps_of(ours), maps_of(eager), inputs)


def assert_recorded(results, calls, inputs):
    """Every call of every tower, of which a model's output lists only some."""
    assert {path for path in results if results[path]} == {call.path for call in calls}
    for path in results:
        eager = [call.weights.nan_to_num() for call in calls if call.path == path]
        # Grounding DINO takes two softmaxes, and uses them in the other order.
        ours, eager = (sorted(each, key=lambda a: a.shape[-2:]) for each in (results[path], eager))
        assert_same_maps(
            ours, [a if a.dim() == 4 else a.view(b.shape) for a, b in zip(eager, ours, strict=True)], inputs
        )
