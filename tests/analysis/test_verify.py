import pytest
import torch

import hf_attn_scores as hfa
from hf_attn_scores.engines.interface import without

from ..support.models import pair
from ..support.prompts import prompt_for
from ..support.texts import FACT, QUESTION

SENTENCES = ["One fish swims.", "Two birds sing.", "Red cats sleep.", "Blue dogs bark."]


def log_probability(eager, ids, count, hidden=()):
    mask = torch.ones(1, len(ids)).index_fill(1, torch.tensor(hidden, dtype=torch.int64), 0)
    logits = eager(torch.tensor([ids]), attention_mask=mask, position_ids=torch.arange(len(ids))[None]).logits
    return logits[0, -count - 1 : -1].log_softmax(1).gather(1, torch.tensor(ids[-count:])[:, None])[:, 0].detach()


@pytest.mark.parametrize(("kind", "options"), [("llama", {}), ("gpt_oss", {"sliding_window": 20})])
@pytest.mark.parametrize("is_stateful", [False, True])
def test_effects_are_what_eager_loses(tokenizer, kind, options, is_stateful):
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
        assert effects == sorted(effects, reverse=True)
    after_the_whole = read[read.index(len(ids) - 1) + 1 :]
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
