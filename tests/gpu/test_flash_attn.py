"""Our calls into the real flash-attn-4, which checks its arguments and compiles for fake tensors."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from hf_attn_scores import backends
from hf_attn_scores.backends.fused import FlashAttnBackend
from hf_attn_scores.spec import Logits, Mask

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _a_hopper_chip(monkeypatch):
    for name, value in {
        "FLASH_ATTENTION_ARCH": "sm_90",
        "CUTE_DSL_ARCH": "sm_90a",
        "FLASH_ATTENTION_NUM_SMS": "132",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("hf_attn_scores.backends.triton._compute_capability", lambda device: (9, 0))


@pytest.mark.parametrize(
    ("causal", "window", "softcap", "sink_shape", "expected"),
    [
        (True, None, None, None, {"causal": True, "window_size": (None, None)}),
        (True, 128, None, (1, 8, 1, 1), {"causal": True, "window_size": (127, 0)}),
        (False, 65, 30.0, (2, 8, 300, 1), {"causal": False, "window_size": (64, 64), "softcap": 30.0}),
    ],
)
def test_flash_attn_4_takes_our_call(causal, window, softcap, sink_shape, expected):
    backend, calls = FlashAttnBackend(), []
    generation, function = backend._installed[1:]
    backend._installed = (
        None,
        generation,
        lambda *inputs, **options: calls.append(options) or function(*inputs, **options),
    )
    with FakeTensorMode():
        q, k = (torch.empty(2, 300, heads, 64, dtype=torch.bfloat16, device="cuda").transpose(1, 2) for heads in (8, 2))
        logits = Logits(q, k, 0.125, softcap, Mask.banded(300, 300, causal, window, q.device))
        assert backends.choose_forward(logits, 64).name == "flash_attn"
        out, (lse, residual), *_ = backend.forward(
            logits, k, sink_shape and torch.empty(sink_shape, device="cuda"), None, False
        )
    assert generation == 4 and expected.items() <= calls[0].items()
    assert ("learnable_sink" in calls[0]) == (sink_shape == (1, 8, 1, 1))
    assert (out.shape, out.dtype, out.stride()) == (q.shape, q.dtype, q.stride())
    assert (lse.shape, lse.dtype, residual.shape) == ((2, 8, 300, 1), torch.float32, lse.shape)
