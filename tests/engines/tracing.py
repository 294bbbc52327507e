import functools
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_attn_scores as hfa

from ..support.texts import FACT, QUESTION, SMOLLM, with_a_fact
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
    assert ours._evidence.mean.keys.tokens == theirs._evidence.mean.keys.tokens and "<html" in ours.to_html()
    for a, b in zip(ours._evidence.heads, theirs._evidence.heads, strict=True):
        assert torch.allclose(a.weights, b.weights, atol=1e-3)


def assert_verifies_by_deleting_and_takes_any_prompt(engine):
    documents = {"menu": "Soup is served at noon. Tea is at five.", "gates": f"They are green. {FACT}"}
    options = {"system": "Be brief.", "answer": ["It is 48213.", "At noon."], "verify": True}
    with pytest.warns(hfa.PerformanceWarning, match="reads it again"):
        ours = hfa.trace(engine, None, documents, [QUESTION, "When is soup?"], **options)
    deleting = mock.patch.object(_model(), "_is_stateful", True, create=True)
    with deleting, pytest.warns(hfa.PerformanceWarning):
        theirs = hfa.trace(_model(), tokenizer(), documents, [QUESTION, "When is soup?"], **options)
    for a, b, name in zip(ours, theirs, ("gates", "menu"), strict=True):
        assert a.sources[0].document == name and a.sources[0].effect == pytest.approx(b.sources[0].effect, abs=0.02)
    chat = [{"role": "system", "content": FACT}, {"role": "user", "content": QUESTION}]
    assert hfa.trace(engine, None, messages=chat, answer="It is 48213.").sources[0].document == 0
