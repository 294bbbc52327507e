"""Decoding steps share their keys with no wait, and stay exact. Here the reference does the kernels' work."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DynamicCache

import hf_attn_scores as hfa
from hf_attn_scores import backends
from hf_attn_scores.attention.keys import device as device_keys

from ..support.models import assert_same_maps, batch, generate, held_bytes, small
from ..support.shares import examples
from .device import DEVICE, watching

pytestmark = pytest.mark.filterwarnings("ignore:Attention is running in plain torch")
STATIC = {"cache_implementation": "static", "disable_compile": True}


@pytest.fixture(autouse=True)
def _on_the_reference(as_cuda, monkeypatch):
    monkeypatch.setattr(backends.BACKENDS["triton"], "declines", lambda *_: "it is switched off for this test.")
    monkeypatch.setattr(backends, "FORWARD_ONLY", {})


def model_and_eager(kind="llama"):
    return small(kind, head_dim=64).to(DEVICE), small(kind, "eager", head_dim=64)


def there(inputs):
    return {name: tensor.to(DEVICE) for name, tensor in inputs.items()}


def here(steps):
    return [a.cpu() for step in steps for a in step]


@pytest.mark.parametrize("options", [{}, STATIC, {"num_beams": 2}], ids=["dynamic", "static", "beams"])
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_generate_matches_eager_and_none_of_our_code_waits_in_a_layer(kind, options):
    (model, eager), inputs = model_and_eager(kind), batch(20, padding=3)
    with watching() as seen:
        ours = generate(model, there(inputs), 8, **options)
    assert [wait for wait in seen.waits if "hf_attn_scores/" in wait and "hf/masks/builder.py" not in wait] == []
    expected = generate(eager, inputs, 8, **options)
    assert_same_maps(here(ours.attentions[1:]), here(expected.attentions[1:]))


@pytest.mark.parametrize("options", [{}, STATIC], ids=["dynamic", "static"])
@pytest.mark.parametrize("is_read_at_once", [False, True])
def test_only_the_last_step_keeps_dense_rows(options, is_read_at_once):
    model, inputs = model_and_eager()[0], there(batch(600, padding=0))
    if is_read_at_once:
        model.model.layers[1].self_attn.register_forward_hook(lambda module, args, out: out[1].sum(-1) is None or None)
    steps = generate(model, inputs, 12, **options).attentions
    prompt, one_step_s_rows = held_bytes(steps[0]), sum(a.numel() * 4 for a in steps[-1])
    queries = 10 * 2 * 2 * 4 * 64 * 4
    assert held_bytes(a for step in steps[:-1] for a in step) - prompt < 1.2 * queries < 10 * one_step_s_rows / 5


def test_a_second_prompt_soon_gets_keys_of_its_own():
    model = model_and_eager()[0]
    first = generate(model, there(batch(300, padding=0)), 10, **STATIC)
    second = generate(model, {"input_ids": torch.tensor([[5, 6], [7, 8]]).to(DEVICE)}, 10, max_cache_len=310, **STATIC)
    assert first.attentions[-1][0].shape[3] > 300 and second.attentions[-1][0].shape[3] > 300
    assert [step[0]._held.node.logits.bias is None for step in second.attentions] == [False] + [True] * 8 + [False]


def test_a_full_sliding_window_does_not_copy_its_keys_at_every_step():
    model = small("mistral", head_dim=64, sliding_window=50).to(DEVICE)
    steps = generate(model, there(batch(60, padding=0)), 20).attentions
    assert sum(step[0]._held.node.logits.bias is None for step in steps) == 2


@examples(25)
@given(
    actions=st.lists(st.sampled_from(["step", "step", "step", "chunk", "crop", "edit", "swap", "drop"]), min_size=12),
    seed=st.integers(0, 1 << 30),
)
@torch.no_grad()
def test_whatever_happens_to_the_cache_and_however_late_the_verdicts(actions, seed):
    runs, ids, arrivals = [], batch(40, padding=0)["input_ids"], random.Random(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device_keys._Verdicts, "has_arrived", lambda ledger: arrivals.random() < 0.4)
        for model in model_and_eager():
            cache, steps = DynamicCache(config=model.config), []
            for number, action in enumerate(["chunk", *actions[:20]]):
                if action in ("step", "chunk"):
                    tokens = ids.roll(number, 1)[:, : 1 if action == "step" else 40].to(model.device)
                    steps.append(model(tokens, past_key_values=cache, output_attentions=True).attentions)
                elif action == "crop":
                    cache.crop(-2)
                elif action == "edit":
                    cache.layers[number % 2].keys[0, 1, -1] += 1
                elif action == "swap":
                    cache.reorder_cache(torch.tensor([1, 0]).to(model.device))
                elif len(steps) > 1:
                    del steps[0]
            runs.append(here(steps))
    assert_same_maps(*runs, tolerance=1e-4)


class OverwritingItsOutputs:
    """A backend for torch.compile that, like a CUDA graph, spoils what a graph returned when it next runs."""

    def __call__(self, graph, _):
        earlier = []

        def run(*inputs):
            for tensor in earlier:
                tensor.data.fill_(7)
            outputs = graph(*inputs)
            given = {each.untyped_storage().data_ptr() for each in inputs if type(each) is torch.Tensor}
            own = (each for each in outputs if type(each) is torch.Tensor)
            earlier[:] = [each for each in own if each.untyped_storage().data_ptr() not in given]
            return outputs

        return run


@torch.no_grad()
def test_a_model_s_maps_outlive_a_cuda_graph_s_next_run():
    from hf_attn_scores.hf.forward import flash_scores_attention

    def layer(q, k, v):
        return flash_scores_attention(module, q + 0, k + 0, v, is_causal=True, output_attentions=True)

    def function(q, k, v):
        return hfa.attention(q + 0, k + 0, v, causal=True)

    module, inputs = torch.nn.Identity(), [torch.randn(3, 1, 2, 9, 8).to(DEVICE) for _ in range(3)]
    for each in (layer, function):
        compiled = torch.compile(each, backend=OverwritingItsOutputs())
        maps = [compiled(*factors)[1] for factors in inputs]
        assert_same_maps(here([maps]), [function(*factors)[1].dense().cpu() for factors in inputs])
