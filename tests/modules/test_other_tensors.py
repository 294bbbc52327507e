"""A product or a large tensor that is not attention stays what it was under `enable`."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hf_attn_scores as hfa

from ..support.networks import Function
from ..support.oracle import assert_close


def _written_through_a_view(a, b):
    product = a @ b.mT
    view = product.view(-1, *product.shape[2:])
    total = product.cumsum(-1)
    view.mul_(2)
    return product + total


class OwnSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores):
        ctx.save_for_backward(weights := scores.softmax(-1))
        return weights

    @staticmethod
    def backward(ctx, grad):
        (weights,) = ctx.saved_tensors
        return weights * (grad - (weights * grad).sum(-1, keepdim=True))


OTHER_PRODUCTS = {
    "in a custom function": lambda a, b: OwnSoftmax.apply(a @ b.mT / 2) @ b,
    "in TorchScript": lambda a, b: torch.jit.CompilationUnit("def f(x):\n return x.sin() * 2\n").f(a @ b.mT),
    "a classifier": lambda a, b: (a @ F.normalize(b[0, 0]).T).softmax(-1),
    "dropped out": lambda a, b: (torch.manual_seed(0), F.dropout(a @ b.mT))[1],
    "transposed": lambda a, b: (a @ b.mT).mT,
    "bare": lambda a, b: a @ b.mT,
    "scaled": lambda a, b: (a @ b.mT * 0.5 + 1).relu(),
    "chained": lambda a, b: (a @ b.mT) @ b,
    "normalised": lambda a, b: F.layer_norm(torch.einsum("bhid,bhjd->bihj", a, b), (9,)),
    "summed": lambda a, b: (a @ b.mT).sum(-1),
    "over the heads": lambda a, b: (a @ b.mT).softmax(1),
    "a similarity": lambda a, b: (a[0, 0] @ b[0, 0].T).softmax(-1),
    "a loss": lambda a, b: F.cross_entropy(a[0] @ b[0].mT, torch.zeros(3, 9, dtype=torch.long)),
    "added to a plain tensor": lambda a, b: torch.ones(2, 3, 9, 9).add_(a @ b.mT),
    "written through a view": _written_through_a_view,
}


@pytest.mark.filterwarnings("ignore:No attention was seen")
@pytest.mark.parametrize("name", OTHER_PRODUCTS)
def test_another_product_is_the_plain_tensor_that_it_was_with_its_second_derivative(name):
    a, b = torch.randn(2, 2, 3, 9, 4).requires_grad_()
    layer = Function(lambda *inputs: setattr(layer, "kept", OTHER_PRODUCTS[name](*inputs)) or layer.kept)

    def results():
        (slope,) = torch.autograd.grad((out := layer(a, b)).sin().sum(), a, create_graph=True)
        return out, layer.kept, slope, *torch.autograd.grad(slope.square().sum(), b)

    expected = results()
    with hfa.enable(layer):
        for ours, theirs in zip(results(), expected):
            assert type(ours) is torch.Tensor
            assert_close(ours, theirs, 1e-4)


@pytest.mark.filterwarnings("ignore:No attention was seen")
def test_a_product_is_not_changed_by_a_later_write_to_its_factor():
    a, b = torch.randn(2, 1, 3, 9, 4)
    expected, layer = a @ b.mT, Function(lambda: (a @ b.mT, a.zero_())[0])
    with hfa.enable(layer):
        assert_close(layer(), expected, 1e-6)


def _filled_in_a_loop(x):
    buffer = torch.zeros(2, 1024, 1024)
    rows = buffer[1]
    for row in range(3):
        rows[row] = x * row
    return buffer


LARGE_TENSORS = {
    "returned": lambda x: torch.ones(1024, 1024).tril(),
    "filled in a loop": _filled_in_a_loop,
    "multiplied": lambda x: torch.ones(1024, 1024).triu() @ x,
    "given a gradient": lambda x: torch.full((1024, 1024), 2.0).mul_(x),
    "looked up": lambda x: x[(torch.arange(1024)[:, None] - torch.arange(1024)).abs()],
    "exported": lambda x: torch.from_numpy((torch.arange(1024)[:, None] < torch.arange(1024)).numpy()) * x,
    "copied": lambda x: pickle.loads(pickle.dumps(copy.deepcopy(torch.ones(1024, 1024).tril_()))) * x,
    "pickled": lambda x: pickle.loads(pickle.dumps(torch.ones(1024, 1024).tril_())) * x,
    "a few rows": lambda x: torch.ones(1024, 1024).tril()[5:7] * x,
}


@pytest.mark.filterwarnings("ignore:No attention was seen")
@pytest.mark.parametrize("name", LARGE_TENSORS)
def test_a_large_tensor_that_proves_to_be_no_mask_is_plain(name):
    layer, x = Function(LARGE_TENSORS[name]), torch.randn(1024, requires_grad=True)
    expected = layer(x)
    with hfa.enable(layer):
        found = layer(x)
    assert type(found) is torch.Tensor and torch.equal(found, expected)
    if expected.requires_grad:
        assert_close(*(torch.autograd.grad(each.sum(), x)[0] for each in (found, expected)), 1e-2)


def _given_as_data(values):
    holder = torch.zeros(1)
    holder.data = values
    return holder


@pytest.mark.filterwarnings("ignore:No attention was seen")
@pytest.mark.parametrize(
    "make",
    [
        lambda x: _given_as_data(torch.ones(1024, 1024).tril()),
        lambda x: _given_as_data(x @ x.mT),
        lambda x: nn.Parameter(torch.ones(1024, 1024)),
        lambda x: nn.Parameter((x @ x.mT).detach()),
        lambda x: nn.Embedding(1024, 1024).weight,
        lambda x: nn.LazyLinear(1024)(torch.ones(1024)),
    ],
)
def test_a_forward_may_make_parameters_and_hand_over_memory(make):
    layer, x = Function(lambda: (torch.manual_seed(0), make(x))[1]), torch.randn(1, 2, 9, 4)
    with hfa.enable(layer):
        found = layer()
    assert torch.equal(found, layer()) and isinstance(found, nn.Parameter) == isinstance(layer(), nn.Parameter)


def test_a_mask_that_the_model_keeps_is_lazy_while_it_is_enabled_and_plain_afterwards():
    def attend(x):
        layer.seen = torch.ones(1100, 1100, dtype=torch.bool).tril() if layer.seen is None else layer.seen
        return F.scaled_dot_product_attention(x, x, x, layer.seen)

    layer, x = Function(attend), torch.randn(1, 1, 1100, 4)
    layer.register_buffer("seen", None)
    with hfa.enable(layer):
        found = layer(x)
        assert type(layer.seen) is not torch.Tensor
        with pytest.raises(RuntimeError, match="no memory to give"):
            _given_as_data(layer.seen)
    assert type(layer.seen) is torch.Tensor
    assert_close(found, layer(x), 1e-5)
