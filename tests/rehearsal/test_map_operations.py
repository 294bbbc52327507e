"""Writes to maps, and the operations that stream, mix no devices."""

import pytest
import torch
import torch.nn.functional as F

import hf_attn_scores as hfa

from ..support.operations import PROGRAMS, STREAMED, cases, streamed_names
from ..support.twins import assert_same
from .device import DEVICE

pytestmark = [
    pytest.mark.usefixtures("nothing_is_small"),
    pytest.mark.filterwarnings("ignore:Attention is running in plain"),
]


def on_each_device(queries, keys, heads):
    q, k = torch.randn(2, heads, queries, 8), torch.randn(2, heads, keys, 8)
    return [hfa.attention(q.to(device), k.to(device), k.to(device))[1] for device in (DEVICE, "cpu")]


def assert_same_on_both(there, here):
    assert there.device == DEVICE
    assert_same(there.cpu(), here.dense() if isinstance(here, hfa.AttentionMap) else here)


@pytest.mark.parametrize("expression", cases(STREAMED))
def test_an_operation(expression):
    pairs = zip(on_each_device(32, 32, 2), on_each_device(32, 32, 2))
    assert_same_on_both(*(eval(expression, streamed_names(a, b)) for a, b in pairs))


# Off the CPU the first is a copy, and the second is a stated departure.
@pytest.mark.parametrize(
    "program", [p for p in PROGRAMS.strip().splitlines() if "cpu()" not in p and "].data" not in p]
)
def test_a_write(program):
    scopes = [{"torch": torch, "F": F, "a": a, "r": a, "idx": [29, 3, 17]} for a in on_each_device(20, 30, 4)]
    for scope in scopes:
        exec(program, scope)
    for name in ("a", "r"):
        assert_same_on_both(*(scope[name] for scope in scopes))
