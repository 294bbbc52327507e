"""Checks a model's logits, maps and gradients of maps against eager."""

import contextlib
from typing import NamedTuple

import torch

import hf_attn_scores as hfa
from hf_attn_scores.hf.edits.targets import head_count
from hf_attn_scores.hf.layers import AttentionLayers, is_routed

from ..support.oracle import assert_close
from .comparing import TOLERANCE, assert_recorded, assert_same_outputs, maps_of, named
from .reference import watching
from .subjects import prediction


class Run(NamedTuple):
    """Of eager."""

    output: dict
    calls: list


def _gradients(output, without=()):
    """As Transformers' own test_retain_grad_hidden_states_attentions asks, but of every map."""
    maps = [a for a in maps_of(output) if a.requires_grad]
    firsts = (each[0] for each in named(output, "hidden_states") if isinstance(each, tuple) and each)
    states = [each for each in firsts if isinstance(each, torch.Tensor) and each.requires_grad]
    for number, tensor in enumerate((*maps, *states)):
        if number not in without:
            tensor.retain_grad()
    prediction(output).sin().sum().backward()
    return [each.grad for each in (*maps, *states)]


@torch.enable_grad()
def _compare_gradients(ours, eager):
    try:
        expected = _gradients(eager)
    except RuntimeError:  # it has no backward pass under eager
        return
    # T5Gemma 2 returns slices of its weights. Under eager they get no gradient, and to ask for ours raises.
    without = [number for number, gradient in enumerate(expected) if gradient is None]
    # SqueezeBERT and ProphetNet return logits, whose gradient cannot be asked for.
    without += [
        number for number, a in enumerate(a for a in maps_of(eager) if a.requires_grad) if a.min() < 0 and a.dim() > 2
    ]
    expected = [None if number in without else each for number, each in enumerate(expected)]
    for gradient, theirs in zip(_gradients(ours, without), expected, strict=True):
        assert gradient is not None or theirs is None
        if theirs is not None:
            assert_close(gradient, theirs, TOLERANCE * max(1, float(theirs.abs().max())))


def _assert_no_head_would_be_refused(model, results):
    modules = AttentionLayers(model).modules
    paths = [path for path in results if path in modules and is_routed(modules[path])]  # others are checked as they run
    assert all((head_count(modules[path]) or a.shape[1]) >= a.shape[1] for path in paths for a in results[path])


def compare_forward(subject, model, as_sdpa, routes_attention):
    """Returns the maps in our output, and the results of recording every module.

    With gradients, attention takes the general path. Without them, a call this small takes the short one.
    """
    inputs = subject.inputs
    with torch.enable_grad():
        with watching(subject.eager, as_sdpa):
            eager = subject.run_asking_in_config(subject.eager, inputs)
        ours = subject.run_asking_in_config(model, inputs)
    assert_same_outputs(ours, eager, inputs)
    assert_same_outputs(subject.run_asking_in_config(model, inputs), eager, inputs)
    if lazy := [a for a in maps_of(ours) if isinstance(a, hfa.AttentionMap)]:
        assert any(a.requires_grad for a in lazy)
        _compare_gradients(ours, eager)

    inputs = subject.padded_inputs
    with watching(subject.eager, as_sdpa) as calls:
        eager = subject.run(subject.eager, inputs)
    recording = hfa.record(model, lambda a: a) if routes_attention else contextlib.nullcontext({})
    with torch.enable_grad(), recording as results:
        ours = subject.run(model, inputs)
    assert_same_outputs(ours, eager, inputs)
    ours = subject.run(model, inputs)
    assert_same_outputs(ours, eager, inputs)
    assert not any(a.requires_grad for a in maps_of(ours))
    if routes_attention:
        assert_recorded(results, calls, inputs)
        _assert_no_head_would_be_refused(model, results)
    return maps_of(ours), results


def compare_generate(subject, model, as_sdpa):
    """Returns our output and eager's run, or None if eager cannot generate from these inputs."""
    eager = None
    with contextlib.suppress(Exception), watching(subject.eager, as_sdpa) as calls:
        eager = subject.generate(subject.eager)
    if eager is None:
        return None
    ours = subject.generate(model)
    assert_same_outputs(ours, eager, subject.padded_inputs)
    return ours, Run(eager, calls)
