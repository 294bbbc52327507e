"""`patch` makes a layer's output ``fn(weights) @ values``, in any kind of layer."""

import contextlib
from unittest import mock

import pytest
import torch
from transformers import AttentionInterface

import hf_attn_scores as hfa
from hf_attn_scores.backends.cpu import CpuBackend
from hf_attn_scores.maps.reading import streaming

from ..support import models
from ..support.networks import GPT, changed_by_hooks, tokens
from ..support.oracle import assert_close

IS_SWAPPED = torch.tensor([True, False, False, True]).view(4, 1, 1)


def _write_heads(a, other):
    a[:, [0, 3]] = other[:, [0, 3]]


def _scale_a_row(a, other):
    a[:, :, -1] *= 0.5


# Each takes a layer's weights, and that layer's in another pass.
IN_THE_KERNEL = {
    "same": lambda a, other: a,
    "frozen": lambda a, other: a.detach(),
    "swapped": lambda a, other: other,
    "heads written": _write_heads,
    "heads chosen": lambda a, other: torch.where(IS_SWAPPED, other, a),
    "heads joined": lambda a, other: torch.cat([other[:, :2], a[:, 2:].detach()], 1),
    "heads permuted": lambda a, other: a[:, [1, 0, 3, 2]],
    "heads silenced": lambda a, other: a * IS_SWAPPED,
    "rows silenced": lambda a, other: a.masked_fill(torch.arange(20)[:, None] < 3, 0),
    "without NaNs": lambda a, other: torch.where(a.isnan(), 0, a).nan_to_num(),
    "mixed": lambda a, other: 0.25 * a + 0.75 * other,
}
CHANGES = IN_THE_KERNEL | {
    "sharpened": lambda a, other: a**2 / (a**2).sum(-1, keepdim=True),
    "a row scaled": _scale_a_row,
    "plain": lambda a, other: torch.ones(a.shape).tril() / 20,
}


def applied(change, weights, other):
    copy = weights.clone()
    result = change(copy, other)
    return copy if result is None else result


def gradients_of(model, logits):
    return torch.autograd.grad(logits.sin().sum(), list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_a_patch_of_any_module_equals_a_hook_on_plain_weights(name, is_fused):
    others = {}
    twin = changed_by_hooks(
        GPT(), lambda n, a: applied(CHANGES[name], a, others[n]) if n in others else others.update({n: a})
    )
    twin(tokens(seed=2))
    expected, model = twin(tokens()), GPT(is_fused)
    with hfa.record(model) as maps:
        model(tokens(seed=2))
    earlier = iter([maps[0][0], maps[1][0]])
    with hfa.patch(model, lambda a: CHANGES[name](a, next(earlier))):
        logits = model(tokens())
    assert_close(logits, expected, 1e-4)
    for ours, theirs in zip(gradients_of(model, logits), gradients_of(twin, expected)):
        assert_close(ours, theirs, 1e-4 * max(1, theirs.abs().max().item()))


@contextlib.contextmanager
def eager_with(change):
    """Makes eager attention apply ``change(module, weights)``."""

    def get_interface(_, name, eager):
        def attend(module, q, k, v, *args, **options):
            weights = change(module, eager(module, q, k, v, *args, **options)[1])
            return (weights @ v.repeat_interleave(q.shape[1] // v.shape[1], 1)).transpose(1, 2).contiguous(), weights

        return attend

    with mock.patch.object(AttentionInterface, "get_interface", get_interface):
        yield


@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "gemma2"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_patch_under_flash_scores_equals_eagers_in_logits_attentions_and_gradients(name, kind):
    def run(model, block):
        other = model(tokens(seed=2), output_attentions=True).attentions[1]
        with block(lambda a: applied(CHANGES[name], a, other)):
            output = model(tokens(), output_attentions=True)
        return output.logits, *output.attentions, *gradients_of(model, output.logits)

    model, eager = models.pair(kind)
    expected = run(eager, lambda change: eager_with(lambda module, a: change(a) if module.layer_idx else a))
    for ours, theirs in zip(run(model, lambda change: hfa.patch(model, change, layers=[1])), expected, strict=True):
        assert_close(ours + 0, theirs, 1e-4 * max(1, theirs.abs().max().item()))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("implementation", ["flash_scores", "sdpa", "eager"])
def test_a_patch_holds_through_generate(implementation, cache):
    model, eager, inputs = (
        models.small("llama", implementation),
        models.small("llama", "eager"),
        models.batch(side="right", padding=0),
    )
    options = {"output_logits": True, "cache_implementation": cache, "output_attentions": implementation != "sdpa"}
    with eager_with(lambda _, a: a**2):
        expected = models.generate(eager, inputs, **options | {"output_attentions": True})
    with hfa.patch(model, torch.square), hfa.record(model, layers=[1]) as maps:
        output = models.generate(model, inputs, **options)
    assert_close(torch.stack(output.logits), torch.stack(expected.logits), 1e-4)
    for ours, theirs in zip(maps[1], expected.attentions, strict=True):
        assert_close(ours.dense(), theirs[1][..., : ours.shape[-1]], 1e-5)


@pytest.mark.parametrize("name", IN_THE_KERNEL)
@pytest.mark.parametrize("make", [GPT, lambda: GPT(is_fused=True), models.small])
def test_weights_of_a_pass_stay_in_the_kernel(name, make, monkeypatch):
    model, cells = make(), []
    with torch.no_grad(), hfa.record(model, layers=[1]) as maps:
        model(tokens(seed=2))
    forward = CpuBackend.forward
    monkeypatch.setattr(streaming, "read", None)
    monkeypatch.setattr(
        CpuBackend,
        "forward",
        lambda self, logits, *rest: cells.append(logits.q[..., 0].numel()) or forward(self, logits, *rest),
    )
    with hfa.patch(model, lambda a: IN_THE_KERNEL[name](a, maps[1][0])):
        model(tokens())
    assert sum(cells) == 2 * (2 * 4 * 20) * (2 if name == "mixed" else 1)


def test_the_gradient_of_patched_weights_is_that_of_what_was_returned():
    model, eager = models.pair()
    with eager_with(lambda _, a: a**2):
        expected = eager(tokens(), output_attentions=True)
    with hfa.patch(model, torch.square):
        output = model(tokens(), output_attentions=True)
    found = [torch.autograd.grad(each.logits.sin().sum(), each.attentions[-1])[0] for each in (output, expected)]
    assert_close(found[0].dense(), found[1], 1e-4)


def test_patches_nest_from_the_outside_in_and_follow_edits():
    model = GPT(layers=1)
    with hfa.edit(model, keys=[1]), hfa.record(model) as edited:
        model(tokens())
    with (
        hfa.patch(model, lambda a: a + 1),
        hfa.patch(model, torch.square),
        hfa.edit(model, keys=[1]),
        hfa.record(model) as maps,
    ):
        model(tokens())
    assert_close(maps[0][0].dense(), (edited[0][0].dense() + 1) ** 2, 1e-5)


def test_writing_to_another_passs_map_in_an_inner_block_leaves_that_map_alone():
    model = GPT(layers=1)
    with hfa.record(model) as maps:
        model(tokens())
    with hfa.patch(model, lambda a: maps[0][0]), hfa.patch(model, torch.Tensor.zero_):
        model(tokens())
    assert_close(maps[0][0].sum(-1), torch.ones(2, 4, 20), 1e-5)


@pytest.mark.parametrize("make", [GPT, models.small])
@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda a: a[:, :1], ValueError, r"given weights \[2, 4, 20, 20\].*returned \[2, 1, 20, 20\]"),
        (lambda a: 0.0, TypeError, "returned a float"),
        (lambda a: a > 0, TypeError, "must return weights as floats"),
        (None, TypeError, "`fn` must be a function"),
    ],
)
def test_a_bad_patch_raises_and_leaves_the_model_as_it_was(make, function, error, words):
    model = make()
    before = model(tokens())[0]
    with pytest.raises(error, match=words), hfa.patch(model, function):
        model(tokens())
    assert torch.equal(model(tokens())[0], before)
