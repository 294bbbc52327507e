import math

import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_attn_scores as hfa
from hf_attn_scores.analysis.tracing import verification
from hf_attn_scores.engines.interface import without
from hf_attn_scores.hf.engine import DecoderEngine

from ..support.models import pair
from ..support.prompts import prompt_for
from ..support.texts import FACT, QUESTION, SMOLLM

SENTENCES = ["One fish swims.", "Two birds sing.", "Red cats sleep.", "Blue dogs bark."]


def log_probability(eager, ids, count, hidden=()):
    mask = torch.ones(1, len(ids)).index_fill(1, torch.tensor(hidden, dtype=torch.int64), 0)
    logits = eager(torch.tensor([ids]), attention_mask=mask, position_ids=torch.arange(len(ids))[None]).logits
    return logits[0, -count - 1 : -1].log_softmax(1).gather(1, torch.tensor(ids[-count:])[:, None])[:, 0].detach()


@pytest.mark.parametrize(("kind", "options"), [("llama", {}), ("gpt_oss", {"sliding_window": 20})])
@pytest.mark.parametrize("is_stateful", [False, True])
def test_effects_are_what_eager_loses(tokenizer, kind, options, is_stateful, monkeypatch):
    monkeypatch.setattr(verification, "_MATTERS", -math.inf)  # nothing matters to a random model
    monkeypatch.setattr(verification._Trial, "stand_ins", lambda *_: {})
    model, eager = pair(kind, vocab_size=len(tokenizer), **options)
    model._is_stateful = is_stateful  # then the text is deleted, as on an engine
    context, answer, read = " ".join(SENTENCES), "Red cats sing. One dog swims.", []
    hfa.trace(model, tokenizer, context, "Who?", answer=answer)
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(ids[0].numel())):
        result = hfa.trace(model, tokenizer, context, "Who?", answer=answer, verify=True)
    prompt, reply = prompt_for(tokenizer, context, "Who?"), tokenizer(answer).input_ids
    ids, origin = prompt.ids + reply, prompt.text.index(context)

    def losses(start, end):
        hidden = [n for n, (_, last) in enumerate(prompt.offsets) if start < last - origin <= end]
        stretch = [range(hidden[0], hidden[-1] + 1)]
        rest = (without(ids, stretch), len(reply)) if is_stateful else (ids, len(reply), hidden)
        return log_probability(eager, ids, len(reply)) - log_probability(eager, *rest)

    first = len(tokenizer("Red cats sing.").input_ids)
    for statement, own in zip(result.statements, (slice(first), slice(first, None)), strict=True):
        assert statement.effect == pytest.approx(losses(0, len(context))[own].sum().item(), abs=1e-3)
        effects = [source.effect for source in statement.sources]
        assert effects == pytest.approx([losses(*each[1:3])[own].sum().item() for each in statement.sources], abs=1e-3)
        assert effects and effects == sorted(effects, reverse=True)
    after_the_whole = read[read.index(len(ids)) + 1 :]
    assert is_stateful or max(after_the_whole) <= len(ids) - prompt.ids.index(tokenizer(" Two").input_ids[0])


def test_a_sentence_that_only_repeats_the_name_does_not_lead(model, tokenizer):
    context = "Mirela Novak likes long walks with Mirela Novak's dog. The anthem was written by Mirela Novak. It rains."
    result = hfa.trace(
        model, tokenizer, context, "Who wrote it?", answer="The anthem was written by Mirela Novak.", verify=True
    )
    assert result.sources[0].text == result.answer and result.statements[0].mattered and "nats" in repr(result)


def test_two_sources_that_stand_in_for_each_other(model, tokenizer):
    context = f"It rains. {FACT} Soup is served at noon. {FACT}"
    result = hfa.trace(model, tokenizer, context, QUESTION, answer="48213", verify=True)
    assert [each.text for each in result.statements[0].stand_ins] == [FACT, FACT] and "stand in for each" in repr(
        result
    )


def test_an_answer_that_owes_the_context_nothing(model, tokenizer):
    context, question = "Soup is served at noon. The boiler is old.", "What is the capital of France?"
    result = hfa.trace(model, tokenizer, context, question, answer="The capital of France is Paris.", verify=True)
    assert result.statements[0].mattered is False and "nothing in the context mattered" in repr(result)


def test_a_field_for_which_nothing_mattered_has_no_source(model, tokenizer):
    answer = '{"tenant": "Ada Byrne", "capital_of_france": "Paris"}'
    result = hfa.trace(model, tokenizer, "Tenant: Ada Byrne\nRent: 940", "Give JSON.", answer=answer, verify=True)
    assert [[x.text for x in each.sources[:1]] for each in result.statements] == [["Tenant: Ada Byrne"], []]


@pytest.mark.parametrize("times", [3, 7])
def test_every_stand_in_is_named_within_eight_passes(model, tokenizer, monkeypatch, times):
    wordings = ["The vault code is 7391.", "To open the vault, dial 7391.", "The number 7391 unlocks the vault."]
    facts = [wordings[number % 3] for number in range(times)]
    context = " ".join(f"{fact} The code of locker {n} is 2{n}84." for n, fact in enumerate(facts))
    options = {
        "answer": "<think>The vault code is 7391.</think>Type 7391.",
        "heads": hfa.trace(model, tokenizer, "A.", "B?", answer="C").heads,
    }
    passes, run = [], DecoderEngine.log_probabilities
    monkeypatch.setattr(DecoderEngine, "log_probabilities", lambda *given: passes.append(1) or run(*given))
    result = hfa.trace(model, tokenizer, context, "What is the vault code?", verify=True, **options)
    (statement,) = result.statements
    assert sorted(each.text for each in statement.stand_ins) == sorted(facts) and len(passes) <= 8
    assert statement.sources[:times] == list(statement.stand_ins) and f"and {times} stand in for" in repr(result)


@pytest.mark.parametrize(
    "reply", ["<think>Okafor has the key. Okafor is in Tartu.</think>Tartu", "Okafor has the key, and is in Tartu."]
)
def test_two_sources_that_are_needed_together(model, tokenizer, reply):
    needed = ["Okafor is in Tartu.", "Okafor has the key."]
    context = "Tanaka has the map. Okafor has the key. It rains. Tanaka is in Ghent. Okafor is in Tartu. Tea is hot."
    result = hfa.trace(model, tokenizer, context, "In which town is the key?", answer=reply, verify=True)
    assert sorted(each.text for each in result.sources[:2]) == sorted(needed) and not result.statements[0].stand_ins


@pytest.mark.parametrize("is_stateful", [False, True])
def test_a_source_is_measured_with_its_copy_out_of_sight(model, tokenizer, monkeypatch, is_stateful):
    monkeypatch.setattr(model, "_is_stateful", is_stateful, raising=False)
    context, reply = "The vault code is 7391. The locker code is 2284.", "The vault code is 7391. So type 7391."
    (source, *_) = hfa.trace(model, tokenizer, context, "Which code?", answer=reply, verify=True).statements[1].sources
    prompt, tokens = prompt_for(tokenizer, context, "Which code?"), tokenizer(reply).input_ids
    ids, origin, digit = prompt.ids + tokens, prompt.text.index(context), tokenizer("7").input_ids[0]
    fact = [n for n, (_, last) in enumerate(prompt.offsets) if 0 < last - origin <= source.end]
    copy = [len(prompt.ids) + tokens.index(digit) + n for n in range(4)]
    own = range(len(ids) - len(tokenizer(" So type 7391.").input_ids), len(ids))
    eager = AutoModelForCausalLM.from_pretrained(SMOLLM, attn_implementation="eager", dtype=torch.float32)

    def likelihood(hidden):
        if is_stateful:
            return log_probability(eager, [x for n, x in enumerate(ids) if n not in hidden], len(own)).sum()
        return log_probability(eager, ids, len(ids) - 1, hidden)[[n - 1 for n in (*copy, *own)]].sum()

    assert source.text == "The vault code is 7391." and source.effect > 4
    assert source.effect == pytest.approx((likelihood(copy) - likelihood(fact + copy)).item(), abs=1e-2)


def test_what_the_thinking_invented_is_not_certified(model, tokenizer):
    reply = "<think>I would guess 5518.</think>5518"
    result = hfa.trace(model, tokenizer, "Soup is at noon. It rains.", "Think of a number.", answer=reply, verify=True)
    assert result.statements[0].mattered is False


@pytest.mark.parametrize(
    "reply", ["The shed code is 8046.</think>Type 8046.", "\nThe capital of France is Paris.\n</think>\n\nIt is Paris."]
)
def test_thinking_that_only_has_the_form_of_the_context_is_not_certified(model, tokenizer, reply):
    context = "The vault code is 7391. The locker code is 2284. The gate code is 5510. Dogs must be on a lead."
    question = "What is the shed code?" if "shed" in reply else "What is the capital of France?"
    (statement,) = hfa.trace(model, tokenizer, context, question, answer=f"<think>{reply}", verify=True).statements
    assert statement.mattered is False and not statement.stand_ins


@pytest.mark.parametrize(
    "reply",
    ['{"deposit": 1880, "parking": 60}', '<think>Deposit: 1880 euros. Parking: 60 euros.</think>{"parking": 60}'],
)
def test_another_line_that_was_asked_for_is_no_source(model, tokenizer, reply):
    context = "Tenant: Ada Byrne\nRent: 940 euros\nDeposit: 1880 euros\nParking: 60 euros"
    result = hfa.trace(model, tokenizer, context, "Give the deposit and parking as JSON.", answer=reply, verify=True)
    best, *others = result.fields["parking"].sources
    assert best.text == "Parking: 60 euros" and all(each.effect < best.effect / 3 for each in others)


@pytest.mark.parametrize(
    ("context", "question", "reply"),
    [
        ("Mia is 34 years old. The bus is number 34. Leo is 29 years old. Room 34 is shut.", "How old is Mia?", "34"),
        ("Mia is 34 years old. Room 34 is shut.", "How old is Mia?", "<think>Mia is 34 years old.</think>34"),
        ("Rent: 940 euros\nDeposit: 940 euros", "Give the rent and the deposit as JSON.", '{"rent": 940}'),
        (
            "Ada is in Cork. Cork has a harbour. Ada has the key.",
            "Where is the key?",
            "<think>Ada is in Cork.</think>Cork",
        ),
    ],
)
def test_a_passage_that_has_the_value_by_chance_is_no_stand_in(model, tokenizer, context, question, reply):
    (statement,) = hfa.trace(model, tokenizer, context, question, answer=reply, verify=True).statements
    assert context.startswith(statement.sources[0].text) and statement.mattered and not statement.stand_ins
