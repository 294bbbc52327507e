"""Following a statement back through the thinking, or through earlier statements."""

import dataclasses
import json
import pickle

import pandas
import pytest

import hf_attn_scores as hfa
from hf_attn_scores.analysis.tracing import reader, replies

from ..support.models import small
from ..support.prompts import prompt_for

VAULT, LOCKER, QUESTION = "The vault code is 7391.", "The locker code is 2284.", "What is the vault code?"
CONTEXT = f"The museum opens at nine. {VAULT} Dogs must be on a lead. {LOCKER}"


@pytest.fixture(scope="module")
def thought(model, tokenizer):
    reply = f"<think>\n{LOCKER} No, not that. {VAULT} So it is 7391.\n</think>\n\nYou should type 7391."
    return hfa.trace(model, tokenizer, {"notes": CONTEXT, "menu": "Soup."}, QUESTION, answer=reply, verify=True)


@pytest.mark.parametrize("verify", [False, True])
def test_a_statement_that_repeats_another_is_traced_through_it(model, tokenizer, verify):
    result = hfa.trace(model, tokenizer, CONTEXT, QUESTION, answer=f"{VAULT} So you should type 7391.", verify=verify)
    first, second = result.statements
    assert (first.sources[0].text, first.sources[0].through) == (VAULT, ())
    assert (second.sources[0].text, second.sources[0].through) == (VAULT, (first,))
    assert f"through the answer: {VAULT}" in repr(result)
    digit = result.tokens[-3].sources[0]
    assert (digit.text, digit.through) == (VAULT, (first,))


def test_supplied_thinking_is_no_part_of_the_answer_and_shows_the_way(thought):
    assert (thought.thinking, thought.answer) == (
        f"{LOCKER} No, not that. {VAULT} So it is 7391.",
        "You should type 7391.",
    )
    ((source, *_),) = (each.sources for each in thought.statements)
    assert source.text == source.through[0].text == VAULT and f"through the thinking: {VAULT}" in repr(thought)
    assert all(each.in_thinking and each.text == thought.thinking[each.start : each.end] for each in source.through)


@pytest.mark.parametrize(
    ("context", "reply", "expected"),
    [
        (CONTEXT, "<think>The vault has 7391 and the locker has 2284.</think>2284", LOCKER),
        (CONTEXT, f'<think>{VAULT}</think>{{"code": 7391}}', VAULT),
        (CONTEXT, f"{VAULT} {LOCKER}", LOCKER),
        ("Net: 940\nTax: none\nTotal: 940", '{"net": 940, "total": 940}', "Total: 940"),
        ("仓库的密码是7391。柜子的密码是2284。", "<think>仓库的密码是7391。</think>请输入7391。", "仓库的密码是7391。"),
    ],
    ids=["two facts in one thought", "a field", "a turn of phrase", "equal fields", "no spaces"],
)
def test_only_what_was_copied_leads_back(model, tokenizer, context, reply, expected):
    assert hfa.trace(model, tokenizer, context, "Which?", answer=reply).statements[-1].sources[0].text == expected


@pytest.mark.parametrize("verify", [False, True])
def test_a_number_that_was_worked_out_leads_to_what_it_was_worked_out_from(model, tokenizer, verify):
    facts = ["The rent is 940 euros.", "The deposit is 1875 euros."]
    context = f"Dogs must be on a lead. {facts[0]} The flat is on the top floor. {facts[1]}"
    reply = f"<think>{facts[0]} {facts[1]} 940 + 1875 = 2815.</think>You pay 2815."
    result = hfa.trace(model, tokenizer, context, "What do I pay in all?", answer=reply, verify=verify)
    assert {each.text for each in result.sources[:2]} == set(facts)
    assert all(each.through[-1].text == "940 + 1875 = 2815." for each in result.sources[:2])


@pytest.mark.parametrize("reply", ["<think>Look.</think>\n\nIt is.", "Look.</think>\n\nIt is."])
@pytest.mark.parametrize(
    ("opening", "expected"),
    [
        ("Bot:", "<think>Look.</think>\n\nIt is."),
        ("Bot:<think>\n", "Look.</think>\n\nIt is."),
        (
            "<|start|>assistant",
            "<|channel|>analysis<|message|>Look.<|end|><|start|>assistant<|channel|>final<|message|>It is.",
        ),
    ],
)
def test_supplied_thinking_is_written_as_the_model_would(tokenizer, monkeypatch, reply, opening, expected):
    monkeypatch.setattr(tokenizer, "chat_template", "{{ messages[0].content }}" + f"{{{{ {opening!r} }}}}")
    before, tokens = replies.supplied_tokens(tokenizer, prompt_for(tokenizer, "Text.", "Why?"), reply)
    assert (before, tokenizer.decode(tokens)) == ([], expected)


def test_a_message_s_reasoning_is_its_thinking(model, tokenizer):
    reply = {"role": "assistant", "content": "Type 7391.", "reasoning_content": VAULT}
    result = hfa.trace(model, tokenizer, messages=[{"role": "user", "content": f"{CONTEXT} {QUESTION}"}, reply])
    assert (result.thinking, result.sources[0].text, result.sources[0].through[0].text) == (VAULT, VAULT, VAULT)


@pytest.mark.parametrize("reply", ["<think>Hmm.", "<think>Hmm.</think>\n"])
def test_thinking_with_no_answer_is_refused(model, tokenizer, reply):
    with pytest.raises(ValueError, match="nothing but thinking"):
        hfa.trace(model, tokenizer, CONTEXT, QUESTION, answer=reply)


def test_a_reply_that_was_cut_off_says_so(model, tokenizer):
    whole = hfa.trace(model, tokenizer, CONTEXT, f"{QUESTION} Be brief.", max_new_tokens=60)
    for room, is_cut in ((len(whole.tokens) + 1, False), (3, True)):  # the end token takes one
        result = hfa.trace(model, tokenizer, CONTEXT, f"{QUESTION} Be brief.", max_new_tokens=room)
        assert result.truncated is is_cut and ("cut off" in repr(result)) is is_cut


def test_a_result_as_data_loses_nothing(thought):
    data, source = thought.to_dict(), thought.sources[0]
    assert json.loads(json.dumps(data)) == data == pickle.loads(pickle.dumps(thought)).to_dict()
    assert (data["thinking"], data["truncated"], data["question"]) == (thought.thinking, False, QUESTION)
    assert [each["text"] for each in data["sources"][0]["through"]] == [each.text for each in source.through]
    for rows in (thought.sources, data["sources"], [source._asdict()]):
        row = pandas.DataFrame(rows).iloc[0]
        assert (row.document, row.effect, len(row.through)) == ("notes", source.effect, len(source.through))


def test_long_thinking_is_never_read_as_a_square(tokenizer, monkeypatch):
    widths, plain = [], reader.plain
    monkeypatch.setattr(reader, "plain", lambda rows: widths.append(rows.shape[-1]) or plain(rows))
    hfa.trace(small(vocab_size=len(tokenizer)), tokenizer, CONTEXT, QUESTION, answer=f"<think>{VAULT * 99}</think>So.")
    assert set(widths) == {len(prompt_for(tokenizer, CONTEXT, QUESTION).ids)}


def test_ways_do_not_nest_however_often_a_fact_is_repeated(tokenizer):
    result = hfa.trace(small(vocab_size=len(tokenizer)), tokenizer, CONTEXT, QUESTION, answer=f"{VAULT} " * 40)
    last = dataclasses.asdict(result.statements[-1])
    steps = [step for source in last["sources"] for step in source["through"]]
    assert steps and not any(source["through"] for step in steps for source in step["sources"])


@pytest.mark.parametrize("verify", [False, True])
def test_a_bare_value_leads_to_the_passage_that_was_asked_about(model, tokenizer, verify):
    context, reply = f"The last quiz ended with 7391 as its answer. {CONTEXT}", f"{VAULT} So 7391. My answer: 7391"
    result = hfa.trace(model, tokenizer, context, QUESTION, answer=reply, verify=verify)
    assert result.statements[-1].sources[0].text == VAULT
