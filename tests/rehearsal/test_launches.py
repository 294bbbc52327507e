"""What reaches the driver, through Triton's own compiler and launcher."""

import gc
import weakref

import pytest
import torch
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache, StaticCache

import hf_attn_scores as hfa
from hf_attn_scores import backends
from hf_attn_scores.attention import planned
from hf_attn_scores.backends.triton import arguments
from hf_attn_scores.backends.triton import plan as triton_plan
from hf_attn_scores.hf import calls
from hf_attn_scores.hf.forward import flash_scores_attention
from hf_attn_scores.maps.tensor import in_fp32
from hf_attn_scores.spec import Logits, Mask

from ..support.models import small
from .device import DEVICE, on_device, watching
from .driver import launches, recording

MASK_DTYPES = (torch.int32, torch.uint8)


@pytest.fixture(autouse=True)
def _on_the_recording_driver(as_cuda):
    with recording():
        yield


def factors(queries, keys, batch=1, offset=0):
    """As a model has them: tokens first, and perhaps slices of one projection."""
    return [
        on_device(torch.zeros(batch, length, heads * 64 + offset, dtype=torch.bfloat16))[..., offset:]
        .unflatten(2, (heads, 64))
        .transpose(1, 2)
        for length, heads in ((queries, 8), (keys, 2), (keys, 2))
    ]


def hashes(kernels):
    return {(kernel.name, kernel.hash) for kernel in kernels}


def everything(q, k, v):
    out, a = hfa.attention(q.requires_grad_(), k, v, causal=True)
    torch.autograd.grad(out, q, out.detach())
    a = a.detach()
    return a.sum(-2), a.topk(4), in_fp32(a[:, :, -100:]).dense()


def test_the_checked_kernels_are_the_ones_that_serve_every_length_and_layout():
    with launches() as first:
        everything(*factors(2048, 2048))
    with launches() as again:
        everything(*factors(2048, 2048))
    with launches() as others:
        for sizes in ((1999, 1999), (160, 4096), (1024, 1024, 3), (512, 513, 1, 16), (512, 512, 1, 3)):
            everything(*factors(*sizes))
    assert len(first) > 2 * len(again) > 0  # the samples, then the call
    assert hashes(again) <= hashes(others) == hashes(first)
    assert len(hashes(first)) == len({kernel.name for kernel in first}) == 7


def test_so_it_is_with_a_decoding_step_whether_or_not_its_keys_are_split():
    triton, (q, k, v) = backends.BACKENDS["triton"], factors(1, 5000)
    with launches() as checked:
        assert triton.passes("forward", Logits(q, k, 0.1), v, None, None, False)
    with launches() as used:
        for keys in (1, 16, 17, 5000):
            hfa.attention(*factors(1, keys), causal=True)
    assert [kernel.name for kernel in used] == ["forward"] * 4 + ["merge"]
    assert hashes(used) == hashes(checked)


def test_a_prompt_s_tiles_come_by_tma_unless_padding_could_hold_nan():
    q, k, v = factors(2048, 2048)
    padding = Mask(key_valid=on_device(torch.ones(1, 1, 1, 2048, dtype=torch.bool)))
    for mask, uses_tma in ((Mask.banded(2048, 2048, True, None, DEVICE), True), (padding, False)):
        with launches() as kernels:
            backends.BACKENDS["triton"].forward(Logits(q, k, 0.1, mask=mask), v, None, None, False)
        assert {"cp.async.bulk.tensor" in each.asm["ptx"] for each in kernels if each.name == "forward"} == {uses_tma}


def steps(model, cache, count):
    ids = on_device(torch.ones(1, 40, dtype=torch.long))
    with torch.no_grad():
        for length in [40] + [1] * count:
            yield model.model(ids[:, :length], past_key_values=cache, output_attentions=True).attentions


def model_with(layers):
    model = small(head_dim=64, num_attention_heads=8, num_hidden_layers=layers)
    return model.to(DEVICE, torch.bfloat16)


@pytest.mark.parametrize("is_static", [False, True])
def test_a_decoding_step_with_maps_makes_no_wait_and_two_launches_a_layer(is_static):
    model = model_with(layers=3)
    run = steps(model, StaticCache(model.config, 64) if is_static else DynamicCache(config=model.config), 6)
    kept = [next(run), next(run)]  # these run the first-use checks
    with watching() as seen, launches() as kernels:
        kept += run
    assert seen.waits == [] and len(seen.transfers) == 5  # each step's verdicts
    assert [kernel.name for kernel in kernels] == ["forward", "keep"] * 3 * 5


@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize("window", [None, 300])
@torch.no_grad()
def test_a_plan_made_from_the_last_step_s_launches_as_a_new_one_does(monkeypatch, padding, window):
    def described(value):
        if not isinstance(value, torch.Tensor):
            return value
        return value.shape, value.stride(), value.dtype, value.tolist() if value.dtype in MASK_DTYPES else None

    def launched(is_afresh):
        seen, cache, kept = [], DynamicCache(), []
        monkeypatch.setattr(
            arguments.Launch, "__call__", lambda launch, *given: seen.append((launch.grid, *tree_leaves(given)))
        )
        for length in (510, 1, 1, 1, 1):  # past 512 keys there are more tiles and splits
            if len(kept) == 1:
                seen.clear()  # the prompt's
            if is_afresh:
                triton_plan._latest.clear()
                planned.calls.clear()
            mask = (torch.arange(cache.get_seq_length() + length) >= padding)[None].to(DEVICE)
            ids = on_device(torch.ones(1, length, dtype=torch.long))
            kept.append(model(ids, mask, past_key_values=cache, output_attentions=True))
        return [list(map(described, each)) for each in seen]

    model = small("mistral", head_dim=64, sliding_window=window).to(DEVICE, torch.bfloat16).model
    launched(is_afresh=True)  # the first-use checks
    assert launched(is_afresh=False) == launched(is_afresh=True) != []


def test_a_plan_keeps_no_cache_alive():
    model, (q, k, v) = model_with(layers=1), factors(1, 50)
    layer = model.model.layers[0].self_attn
    assert type(calls.read_call(layer, (q, k, v), None, None, {}, None, True, True).plan) is triton_plan.TritonPlan
    flash_scores_attention(layer, q, k, v, output_attentions=True)
    inputs = [weakref.ref(tensor) for tensor in (q, k, v)]
    del q, k, v
    gc.collect()
    assert [each() for each in inputs] == [None] * 3
