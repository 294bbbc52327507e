import functools

import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_attn_scores as hfa

from ..texts import FACT, QUESTION, SMOLLM, with_a_fact
from .checkpoints import tokenizer

CONTEXT = f"Ünïcödé 🙂 comes first, then <|im_end|>.\n\n{with_a_fact()}"
CASES = [{"max_new_tokens": 12}, {"answer": FACT, "overview": True}, {"answer": FACT, "heads": [(18, 6), (-13, 3)]}]


@functools.cache
def _model():
    return AutoModelForCausalLM.from_pretrained(SMOLLM, attn_implementation="flash_scores", dtype=torch.float32)


def assert_traces_as_transformers_does(engine, options):
    ours = hfa.trace(engine, None, CONTEXT, QUESTION, **options)
    theirs = hfa.trace(_model(), tokenizer(), CONTEXT, QUESTION, **options)
    assert ours.answer == theirs.answer and ours.sources[0].text == FACT
    assert [(layer % 30, head) for layer, head in ours.heads] == [(layer % 30, head) for layer, head in theirs.heads]
    for a, b in zip(ours.sources, theirs.sources, strict=True):
        assert a[:3] == b[:3] and a.score == pytest.approx(b.score, abs=1e-3)
    assert ours._page.context == theirs._page.context and "<html" in ours.to_html()
    for a, b in zip(ours._page.summaries.values(), theirs._page.summaries.values(), strict=True):
        assert torch.allclose(a.shares, b.shares, atol=1e-3)
