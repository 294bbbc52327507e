import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_attn_scores as hfa
from hf_attn_scores.analysis import prompts, tracing
from hf_attn_scores.analysis.sentences import sentence_spans
from hf_attn_scores.viewer.page import text_pieces

from ..models import pair, small
from ..texts import FACT, QUESTION, with_a_fact


def test_a_planted_fact_is_found_with_its_offsets(model, tokenizer):
    context = f"\n  Ünïcödé 🙂 comes first.\n\n{with_a_fact()}"
    result = hfa.trace(model, tokenizer, context, QUESTION, max_new_tokens=20)
    assert "48213" in result.answer and "".join(token.text for token in result.tokens).strip() == result.answer
    best = result.sources[0]
    assert best.text == context[best.start : best.end] == FACT and FACT in repr(result)
    assert next(token for token in result.tokens if token.text == "8").sources[0].text == FACT
    assert len(result.heads) == 8 and result.thinking == ""


def test_an_answer_that_is_not_in_the_text_has_no_clear_source(model, tokenizer):
    result = hfa.trace(model, tokenizer, with_a_fact(), "What is the capital of Peru?", answer="Lima, by the sea")
    assert result.sources == [] and "no clear source" in repr(result)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
@pytest.mark.parametrize("supplied", [False, True])
def test_scores_are_sums_of_eager_s_rows(tokenizer, monkeypatch, kind, supplied):
    monkeypatch.setattr(tracing, "CLEAR_SHARE", 0)
    model, eager = pair(kind, vocab_size=len(tokenizer), **({"sliding_window": 30} if kind == "gpt_oss" else {}))
    context, heads = "One fish. Two fish. Red fish.", [(0, 1), (1, 3), (1, 0)]
    prompt = prompts.build_prompt(tokenizer, context, "Which?").ids
    ids = eager.generate(torch.tensor([prompt]), max_new_tokens=3)
    if supplied:
        ids = torch.tensor([prompt + tokenizer("a red one").input_ids])
    result = hfa.trace(
        model, tokenizer, context, "Which?", heads=heads, max_new_tokens=3, answer="a red one" if supplied else None
    )
    attentions = eager(ids[:, :-1], output_attentions=True).attentions
    rows = torch.stack([attentions[layer][0, head, -3:] for layer, head in heads]).mean(0)
    first = prompt.index(tokenizer("One").input_ids[0])
    for sources, row in [
        (result.sources, rows.mean(0)),
        *zip((token.sources for token in result.tokens), rows, strict=True),
    ]:
        expected = dict(zip((0, 10, 20), row[first : first + 9].view(3, 3).sum(1).tolist()))
        assert sources[0].start == max(expected, key=expected.get)
        assert [source.score for source in sources] == pytest.approx(
            [expected[each.start] for each in sources], abs=1e-5
        )


def test_heads_are_picked_from_layers_that_can_see_the_whole_text(tokenizer):
    model = small("gpt_oss", vocab_size=len(tokenizer), num_hidden_layers=4, sliding_window=128)
    assert {layer for layer, _ in hfa.trace(model, tokenizer, "Text.", "Why?", answer="So").heads} == {1, 3}


@pytest.mark.parametrize(
    "reply",
    [
        "<think>Let me look.</think>\n\nThe code is 48213.",
        "<|channel|>analysis<|message|>Let me look.<|end|>"
        "<|start|>assistant<|channel|>final<|message|>The code is 48213.",
    ],
)
def test_only_the_final_answer_of_a_reasoning_model_is_traced(model, tokenizer, monkeypatch, reply):
    *thinking, _ = reply.partition("The code")
    forced = tokenizer(thinking[0]).input_ids + tokenizer("The code is 48213.").input_ids
    length, generate = len(prompts.build_prompt(tokenizer, FACT, QUESTION).ids), model.generate
    forcing = {"prefix_allowed_tokens_fn": lambda _, ids: [forced[len(ids) - length]]}
    monkeypatch.setattr(model, "generate", lambda *args, **kwargs: generate(*args, **kwargs, **forcing))
    result = hfa.trace(model, tokenizer, FACT, QUESTION, max_new_tokens=len(forced))
    assert (result.thinking, result.answer, result.sources[0].text) == ("Let me look.", "The code is 48213.", FACT)
    with pytest.raises(RuntimeError, match=r"still thinking.*max_new_tokens"):
        hfa.trace(model, tokenizer, FACT, QUESTION, max_new_tokens=7)


def test_a_control_token_in_the_document_stays_text(tokenizer):
    plain, quoting = (
        prompts.build_prompt(tokenizer, f"He typed {word} there.", "Why?") for word in ("it", "<|im_end|>")
    )
    assert quoting.ids.count(tokenizer.eos_token_id) == plain.ids.count(tokenizer.eos_token_id)
    assert "".join(text_pieces("He typed <|im_end|> there.", quoting.offsets)[0][-2:]) == " there."


def test_a_model_with_no_chat_template():
    name = "openai-community/gpt2"
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="flash_scores")
    result = hfa.trace(model, AutoTokenizer.from_pretrained(name), with_a_fact(), QUESTION, answer=f" {FACT}")
    assert result.sources[0].text == FACT
    with pytest.raises(ValueError, match="this model reads 1,024"):
        hfa.trace(model, AutoTokenizer.from_pretrained(name), with_a_fact() * 9, QUESTION)


def test_sentences():
    text = 'Dr. Li paid 3.50, e.g. Monday. "Why?" she said. It\nwraps!\n\nTitle\n- one\n- two\n\n你好。再见'
    expected = [
        "Dr. Li paid 3.50, e.g. Monday.",
        '"Why?" she said.',
        "It\nwraps!",
        "Title",
        "- one",
        "- two",
        "你好。",
        "再见",
    ]
    assert [text[start:end] for start, end in sentence_spans(text)] == expected


@given(st.lists(st.sampled_from(["a", "B", ". ", "\n", " ", "。", '"', "x" * 300, "🙂"]), max_size=40).map("".join))
def test_sentences_are_short_and_lose_nothing(text):
    sentences = [text[start:end] for start, end in sentence_spans(text)]
    assert "".join("".join(sentences).split()) == "".join(text.split())
    assert all(0 < len(each) <= 500 and each == each.strip() for each in sentences)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"context": " "}, "`context`"),
        ({"question": None}, "`question`"),
        ({"heads": [3]}, "`heads` must be pairs"),
        ({"heads": [(0, 9)]}, "a layer that has 9"),
        ({"heads": [(30, 0)]}, "layer 30"),
        ({"model": small("llama", "sdpa")}, "flash_scores"),
        ({"model": small("bert")}, "causal language model"),
    ],
)
def test_bad_input_is_named(model, tokenizer, change, message):
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        hfa.trace(**{"model": model, "tokenizer": tokenizer, "context": FACT, "question": QUESTION, **change})
