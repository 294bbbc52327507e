"""A forward pass from someone else's kernel, with sinks added by rescaling. Torch's CPU kernel stands for them all."""

import pytest
import torch
from transformers import masking_utils

import hf_attn_scores as hfa
from hf_attn_scores.hf.masks.builder import build_mask
from hf_attn_scores.hf.masks.compact import unpack
from hf_attn_scores.maps.tensor import in_fp32
from hf_attn_scores.spec import Mask

from ..support import oracle
from ..support.oracle import Problem, assert_close, converted
from .properties import gradients


@pytest.mark.parametrize("layout", ["contiguous", "tokens first", "strided"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize("mask", [None, "left padding", "holes"])
def test_values_and_gradients(layout, causal, sinks, mask):
    problem = Problem(queries=70, keys=70 if causal else 33, causal=causal, sinks=sinks, mask=mask, layout=layout)
    inputs = problem.inputs()
    ours, exact = {**converted(inputs, requires_grad=True), "backend": "torch"}, converted(inputs, torch.float64, True)
    assert hfa.attention(**ours)[1].backend == "torch"
    for actual, expected in zip(hfa.attention(**ours), oracle.attention(**exact)):
        assert_close(actual, expected)
    for actual, expected in zip(
        gradients(hfa.attention, ours, True), gradients(oracle.attention, exact, True), strict=True
    ):
        assert_close(actual, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sinks", [False, True])
def test_padding_may_hold_nan_and_fill_a_block_or_a_sequence(dtype, causal, sinks):
    inputs = Problem(batch=4, kv_heads=1, queries=700, keys=700, causal=causal, sinks=sinks).inputs(dtype)
    key = torch.arange(700)
    valid = inputs["mask"] = torch.stack([key >= 600, key < 90, key < 0, key >= 0])[:, None, None]
    exact = oracle.attention(**converted(inputs, torch.float64))
    poisoned = {name: inputs[name].masked_fill(~valid.mT, torch.nan) for name in "kv"}
    out, a = hfa.attention(**{**inputs, **poisoned}, backend="torch")
    assert a.backend == "torch"
    assert_close(out, exact[0], 1e-5 if dtype == torch.float32 else 2e-2)
    assert_close(in_fp32(a), exact[1], 1e-5 if dtype == torch.float32 else 1e-4)


@pytest.mark.parametrize("causal", [False, True])
def test_a_window_that_hides_nothing_is_taken(causal):
    inputs = Problem(causal=causal, window=37).inputs()
    assert_close(hfa.attention(**inputs, backend="torch")[0], oracle.attention(**converted(inputs, torch.float64))[0])


@pytest.mark.parametrize(
    ("problem", "options", "reason"),
    [
        (Problem(mask="dense"), {}, "no mask"),
        (Problem(window=36), {}, "no softcap or window"),
        (Problem(softcap=5.0), {}, "no softcap or window"),
        (Problem(queries=20), {}, "as many queries as keys"),
        (Problem(queries=50), {}, "every query sees a key"),
        (Problem(value_size=8), {}, "equal key and value sizes"),
        (Problem(), {"dropout": 0.1}, "no dropout"),
        (Problem(), {"backend": "flash_attn"}, "half precision on CUDA"),
    ],
)
def test_what_it_would_get_wrong_is_declined(problem, options, reason):
    with pytest.raises(ValueError, match=reason):
        hfa.attention(**problem.inputs(), **{"backend": "torch", **options})


@pytest.mark.parametrize("window", [None, 5])
def test_a_model_s_mask_is_called_a_band_only_where_it_is_one(window):
    function = (
        masking_utils.sliding_window_causal_mask_function(window) if window else masking_utils.causal_mask_function
    )
    sizes = {"batch_size": 1, "q_length": 4, "kv_length": 9, "mask_function": function}
    mask, banded = build_mask(**sizes, q_offset=8, kv_offset=3), Mask.banded(4, 9, True, window, "cpu")
    assert unpack(mask).band == banded.band and torch.equal(unpack(mask).visible(9, "cpu"), banded.visible(9, "cpu"))
    assert unpack(build_mask(**sizes)).band is None  # a static cache, with slots to spare
    assert unpack(mask[:, :, :2]).band is None and banded.narrowed(banded.start, banded.end - 1).band is None
