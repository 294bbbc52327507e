"""What needs no engine."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hf_attn_scores as hfa
from hf_attn_scores.engines.scoring import HeadChoice, Scoring, attention_map
from hf_attn_scores.engines.selection import LayerError, Selection
from hf_attn_scores.maps import storage
from hf_attn_scores.vllm import xargs

from ..support import oracle
from ..support.models import small
from ..support.oracle import Problem, assert_close, converted

HYBRID = {1: 4, 3: 4, 7: 2}


def test_layers_and_heads():
    assert Selection.of(HYBRID).heads == {1: [0, 1, 2, 3], 3: [0, 1, 2, 3], 7: [0, 1]}
    assert Selection.of(HYBRID, layers=[-1, 1], heads=torch.tensor([1, 0])).heads == {7: [1, 0], 1: [1, 0]}
    assert Selection.of(HYBRID, heads=[(3, 2), (-1, 0), (3, 0)]).heads == {3: [2, 0], 7: [0]}
    assert Selection.of(HYBRID, rows="generated").row_range(5, 8) == range(4, 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": 2}, r"only in \[1, 3, 7\]"),
        ({"layers": []}, "`layers` is empty"),
        ({"layers": True}, "whole numbers"),
        ({"heads": 3}, "a layer that has 2"),
        ({"heads": [1, 1]}, "twice"),
        ({"heads": [(1, 1)], "layers": 1}, "pairs with no `layers`"),
        ({"rows": -1}, "slice"),
        ({"rows": slice(0, 9, 2)}, "no step"),
        ({"readout": hfa.entropy}, "the choices are 'entropy'"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Selection.of(HYBRID, **options)


@pytest.mark.parametrize("caught", [KeyError, ValueError])
def test_a_missing_layer_is_one_error_that_each_caller_can_catch(caught):
    with pytest.raises(caught) as engine:
        Selection.of({0: 4, 1: 4}, layers=2)
    with pytest.raises(caught) as transformers, hfa.record(small(), hfa.entropy, layers=2):
        pass
    assert engine.type is transformers.type is LayerError
    assert str(engine.value) == str(transformers.value)
    assert str(engine.value) == "`layers`: this model has no attention in layer 2, only in [0, 1]."


_scalars = st.one_of(
    st.integers(-9, 9), st.integers(), st.floats(), st.text(), st.sampled_from(["1.2", "-3:", "entropy"])
)
_names = st.sampled_from(
    ["output_attentions", *(f"attention_{each}" for each in ("layers", "heads", "rows", "readout"))]
)


@given(st.dictionaries(_names, _scalars | st.lists(_scalars, max_size=3)))
def test_any_xargs_give_a_selection_or_a_short_message(asked):
    try:
        selection = Selection.of(HYBRID, **xargs.options_of({"output_attentions": 1, **asked}))
    except (TypeError, ValueError) as error:
        assert len(str(error)) < 300 and ("`" in str(error) or "layer" in str(error))
    else:
        assert all(0 <= head < HYBRID[layer] for layer, heads in selection.heads.items() for head in heads)


@given(st.lists(st.integers(0, 5), min_size=1, unique=True))
def test_any_heads_in_any_order_survive_the_trip(heads):
    inputs = Problem(batch=1, group=3, queries=5, window=9, softcap=3.0, sinks=True).inputs()
    choice, end = HeadChoice.of(heads, 3), torch.arange(33, 38)
    q, k = inputs["q"][0, heads].transpose(0, 1), inputs["k"][0, choice.kv_heads].transpose(0, 1)
    a = attention_map(q, k, end - 9, end, Scoring(0.25, 3.0, inputs["sinks"]), choice)
    expected = oracle.attention(**converted(inputs, torch.float64))[1][:, heads]
    assert_close(storage.from_bytes(storage.to_bytes(a)), expected)


def test_neither_engine_is_imported_until_it_is_used():
    code = "import sys, hf_attn_scores as hfa; hfa.vllm.fetch, hfa.llama_cpp.capture; print(*sys.modules)"
    assert not {"vllm", "llama_cpp", "fastapi"} & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )
