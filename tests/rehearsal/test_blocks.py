"""A block costs the same time in Python whatever its size, so a GPU must get few and large ones."""

from unittest.mock import Mock

import pytest
import torch

import hf_attn_scores as hfa
from hf_attn_scores import backends, spec
from hf_attn_scores.backends.reference import ReferenceBackend
from hf_attn_scores.hf.masks import intervals
from hf_attn_scores.maps.expression import nodes
from hf_attn_scores.maps.expression.evaluation import Recipe
from hf_attn_scores.maps.reading import formulas, limits, streaming

from .device import DEVICE

HEADS, TOKENS = 32, 32_768


class Hollow(nodes.Node):
    """Notes the cells of each block that it is asked for, and computes none of them."""

    def __init__(self, device):
        super().__init__((HEADS, TOKENS, TOKENS), torch.float32, device, False)
        self.sizes = []

    def recipe(self, cells):
        self.sizes.append(cells.size)
        return Recipe((), lambda: torch.zeros((*cells.shape[:2], 1), device=self.device))


def streamed_blocks(device, view=lambda node: node):
    node = Hollow(device)
    streaming.read(view(node), formulas.of_rows(lambda block: block[..., :1]))
    assert sum(node.sizes) == HEADS * TOKENS**2
    return node.sizes


@pytest.mark.parametrize(("mebibytes", "count"), [(143_771, 512), (81_559, 512), (40_960, 1024), (15_360, 2048)])
def test_a_streamed_read_takes_blocks_in_proportion_to_the_card(as_cuda, mebibytes, count):
    as_cuda.properties.total_memory = mebibytes << 20
    sizes = streamed_blocks(DEVICE)
    assert len(sizes) <= count and 4 * max(sizes) < as_cuda.properties.total_memory / 200


def test_a_mean_over_heads_takes_no_more_blocks(as_cuda):
    assert len(streamed_blocks(DEVICE, lambda node: nodes.Reduced([node], "mean", HEADS, {}, node.dtype))) <= 512


def test_the_cpu_keeps_its_blocks_and_mps_gets_larger_ones():
    assert set(streamed_blocks(torch.device("cpu"))) == {spec.BLOCK_CELLS} == {1 << 22}
    assert spec.block_cells(torch.device("mps")) == 1 << 24


def test_plain_torch_takes_the_same_blocks(as_cuda):
    q = torch.zeros((), device=DEVICE).expand(1, HEADS, TOKENS, 8)
    assert sum(1 for _ in spec.Logits(q, q, 1.0).row_blocks()) == 512


def test_an_unknown_mask_is_scanned_in_the_same_blocks(as_cuda):
    positions, causal = torch.arange(2100, device=DEVICE), Mock(side_effect=lambda _, __, query, key: key <= query)
    mask = intervals.scan(causal, 1, positions, positions)
    assert causal.call_count == 1 and torch.equal(mask.end.flatten(), positions.int() + 1)


class Kernel(ReferenceBackend):
    """Passes for a kernel, and counts its launches."""

    name, launches = "triton", 0

    def block(self, logits, normalizer):
        self.launches += 1
        return super().block(logits, normalizer)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_room", [True, False])
def test_half_precision_is_made_dense_in_one_launch_if_it_fits(as_cuda, small_blocks, monkeypatch, dtype, has_room):
    as_cuda.properties.total_memory = 4 << 20  # so that a small map is many blocks
    monkeypatch.setitem(backends.BACKENDS, "triton", kernel := Kernel())
    q = torch.randn(1, 4, 64, 8, dtype=dtype, device=DEVICE)
    attention = hfa.attention(q, q, q, causal=True, backend="triton")[1][:, :, 3:]
    expected = attention.float().dense().to(dtype)
    monkeypatch.setenv(limits.SETTING, str(attention.numel() * (6 if has_room else 5)))
    kernel.launches = 0
    dense = attention.dense()
    assert kernel.launches == (1 if has_room else 4)
    assert dense.dtype == attention.dtype == dtype and torch.equal(dense, expected)
