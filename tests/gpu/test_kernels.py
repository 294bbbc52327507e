"""What only the Triton kernels have: comparing and extending shared keys, split keys, and 64-bit offsets."""

import pytest
import torch
from hypothesis import given
from torch.utils._pytree import tree_map_only

import hf_attn_scores as hfa
from hf_attn_scores import backends
from hf_attn_scores.attention.inputs import with_dense_mask
from hf_attn_scores.backends.interface import KeptKeys
from hf_attn_scores.backends.triton import TritonBackend
from hf_attn_scores.maps.tensor import in_fp32
from hf_attn_scores.spec import Logits, Mask

from ..support import oracle
from ..support.oracle import Problem, assert_close, converted, problems
from ..support.shares import examples
from .device import DEVICE, on_device

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_the_gpu_backends")]


@examples(150)
@given(problem=problems)
def test_keep_writes_what_is_missing_and_notices_what_differs(problem):
    problem.queries, problem.size = min(problem.queries, 17), min(problem.size, 128)
    inputs, generator = problem.inputs(torch.float16), torch.Generator().manual_seed(problem.seed)
    k, mask = inputs["k"], Mask.banded(problem.queries, problem.keys, problem.causal, problem.window, "cpu")
    logits = Logits(inputs["q"], k, 0.1, problem.softcap, mask)
    if inputs["mask"] is not None:
        logits = with_dense_mask(logits, "mask", inputs["mask"])
    is_written = torch.rand(*k.shape[:2], problem.keys + 3, generator=generator) < 0.8
    kept = KeptKeys(torch.nn.functional.pad(k, (0, 0, 0, 3)).contiguous() * is_written[..., None], is_written)
    if problem.seed % 2:
        kept.keys[-1, -1, problem.seed % problem.keys, -1] += 1
    given = logits, kept, torch.zeros(3, dtype=torch.bool)
    ours = tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE, copy=True), given)
    assert_close(TritonBackend().keep(*ours, 1, True).cpu(), backends.REFERENCE.keep(*given, 1, True))
    for actual, expected in zip((*ours[1], ours[2]), (*given[1], given[2])):
        assert torch.equal(actual.cpu(), expected)


@pytest.mark.parametrize("queries", [1, 5, 70])
def test_keys_that_are_split_among_programs(queries):
    inputs = Problem(batch=1, kv_heads=1, queries=queries, keys=1500, window=900, sinks=True, mask="holes").inputs()
    out, a = hfa.attention(**on_device(inputs), backend="triton")
    expected_out, p = oracle.attention(**converted(inputs, torch.float64))
    assert_close(out.cpu(), expected_out)
    assert_close(hfa.varentropy(a).cpu(), oracle.varentropy(p))


def test_offsets_past_2_to_the_31_elements():
    memory = torch.empty(2**31 + 4096, dtype=torch.float16, device=DEVICE)
    k = memory.as_strided((1, 1, 33, 16), (0, 0, 2**26, 1)).normal_()
    assert_close(
        in_fp32(hfa.attention(k, k, k, backend="triton")[1]).cpu(), oracle.attention(*[k.cpu().double()] * 3)[1]
    )
