import json
import pickle
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import hf_attn_scores as hfa
from hf_attn_scores.analysis.tracing import conversations, prompts, ranking, reader
from hf_attn_scores.analysis.tracing.context import Context
from hf_attn_scores.maps.tensor import unwrap

from ..support.models import pair, small
from ..support.prompts import prompt_for
from ..support.texts import FACT, QUESTION, with_a_fact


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
    monkeypatch.setattr(ranking, "CLEAR_SHARE", 0)
    model, eager = pair(kind, vocab_size=len(tokenizer), **({"sliding_window": 30} if kind == "gpt_oss" else {}))
    context, heads = "One fish. Two fish. Red fish.", [(0, 1), (1, 3), (1, 0)]
    prompt = prompt_for(tokenizer, context, "Which?").ids
    ids = eager.generate(torch.tensor([prompt]), max_new_tokens=3)
    if supplied:
        ids = torch.tensor([prompt + tokenizer("a red one").input_ids])
    result = hfa.trace(
        model, tokenizer, context, "Which?", heads=heads, max_new_tokens=3, answer="a red one" if supplied else None
    )
    assert len(result.statements) == 1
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


@pytest.mark.parametrize("overview", [False, True])
def test_no_map_outlives_its_layer(tokenizer, overview):
    model, alive = small(vocab_size=len(tokenizer)), weakref.WeakSet()

    def count_and_note(attention):
        others = len(alive)
        alive.add(unwrap(attention).node)
        return others

    with hfa.record(model, count_and_note) as counts:
        hfa.trace(model, tokenizer, FACT, QUESTION, max_new_tokens=3, overview=overview)
    assert counts[0] == counts[1] == [0] * 5  # two passes are for finding the heads


@pytest.mark.parametrize("overview", [False, True])
@pytest.mark.parametrize("head", [-1, 4])
def test_a_head_that_a_layer_lacks_is_named(tokenizer, head, overview):
    with pytest.raises(ValueError, match=f"head {head} of a layer that has 4"):
        hfa.trace(small(vocab_size=len(tokenizer)), tokenizer, FACT, QUESTION, heads=[(0, head)], overview=overview)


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
    length, generate = len(prompt_for(tokenizer, FACT, QUESTION).ids), model.generate
    forcing = {"prefix_allowed_tokens_fn": lambda _, ids: [forced[len(ids) - length]]}
    monkeypatch.setattr(model, "generate", lambda *args, **kwargs: generate(*args, **kwargs, **forcing))
    result = hfa.trace(model, tokenizer, FACT, QUESTION, max_new_tokens=len(forced))
    assert (result.thinking, result.answer, result.sources[0].text) == ("Let me look.", "The code is 48213.", FACT)
    with pytest.raises(RuntimeError, match=r"still thinking.*max_new_tokens"):
        hfa.trace(model, tokenizer, FACT, QUESTION, max_new_tokens=7)


def test_a_control_token_in_the_document_stays_text(tokenizer):
    plain, quoting = (prompt_for(tokenizer, f"He typed {word} there.", "Why?") for word in ("it", "<|im_end|>"))
    assert quoting.ids.count(tokenizer.eos_token_id) == plain.ids.count(tokenizer.eos_token_id)
    assert [quoting.text[start:end] for start, end in Context(quoting).pieces[-2:]] == [" there", "."]


def test_a_model_with_no_chat_template():
    name = "openai-community/gpt2"
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="flash_scores")
    result = hfa.trace(model, AutoTokenizer.from_pretrained(name), with_a_fact(), QUESTION, answer=f" {FACT}")
    assert result.sources[0].text == FACT
    with pytest.raises(ValueError, match="this model reads 1,024"):
        hfa.trace(model, AutoTokenizer.from_pretrained(name), with_a_fact() * 9, QUESTION)


def test_each_field_of_a_json_answer_points_at_its_fact(model, tokenizer):
    things = "owl bell kite drum vase sled harp loom raft quilt anvil flute canoe stove".split()  # noqa: SIM905
    values = {thing: 101 + 37 * number for number, thing in enumerate(things)}
    facts = {thing: f"The {thing} costs {value} euros." for thing, value in values.items()}
    answer = f"Here it is:\n```json\n{json.dumps(values, indent=1)}\n```"
    result = hfa.trace(model, tokenizer, " ".join(facts.values()), "Give each price as JSON.", answer=answer)
    assert {path: each.sources[0].text for path, each in result.fields.items()} == facts
    assert result.sources[0].text == facts["owl"] and f"stove: {values['stove']}" in repr(result)
    assert all(each.text == result.answer[each.start : each.end] for each in result.statements)


def test_a_fact_leads_a_long_quotation_that_follows_it(model, tokenizer):
    quoted = (
        "It is useful as a placeholder when a statement is required syntactically, but no code needs to be executed"
    )
    answer = f"The text says:\n\nThe code is 48213. {quoted}."
    result = hfa.trace(model, tokenizer, with_a_fact(), QUESTION, answer=answer)
    assert result.sources[0].text == result.statements[1].sources[0].text == FACT
    assert "placeholder" in result.statements[2].sources[0].text and result.statements[2].sources[0] in result.sources


@pytest.mark.parametrize("names", [(0, 1), ("menu.txt", "gates.pdf")])
def test_a_source_names_its_document_and_its_page(model, tokenizer, names):
    texts = ["Soup is served at noon.", f"\n Gates\n\fThey are green. {FACT}\n\f"]
    context = texts if names[0] == 0 else dict(zip(names, texts))
    result = hfa.trace(model, tokenizer, context, QUESTION, system="Be brief.", answer=FACT)
    for source in (best := result.sources[0], pickle.loads(pickle.dumps(result)).sources[0], best._replace(score=1)):
        text, start, end, _ = source
        assert (source.document, source.page, text) == (names[1], 2, texts[1][start:end]) and text == FACT


def test_a_chat_is_read_as_its_template_renders_it_and_any_message_can_be_a_source(model, tokenizer):
    chat = [
        {"role": "system", "content": "The cellar key is under the blue pot.\n"},
        {"role": "user", "content": "user"},
        {"role": "assistant", "content": f" {FACT}"},
        {"role": "user", "content": "Tell me about the gate and the key."},
    ]
    ids = prompts.build_prompt(tokenizer, conversations.chat_of(chat, None)).ids
    assert ids == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    answer = {
        "role": "assistant",
        "content": [{"type": "text", "text": "The code is 48213. It is under the blue pot."}],
    }
    result = hfa.trace(model, tokenizer, messages=[*chat, answer])
    assert [(each.sources[0].document, each.sources[0].start) for each in result.statements] == [(2, 1), (0, 0)]
    assert result.question == chat[-1]["content"]


def test_a_template_that_drops_a_message_is_refused(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", "{{ messages[-1].content }}")
    with pytest.raises(ValueError, match="rewrites or drops"):
        prompts.build_prompt(tokenizer, conversations.chat_of([{"role": "user", "content": "Hi"}] * 2, None))


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_several_questions_read_the_context_once_and_find_the_heads_once(tokenizer, kind):
    model, read, questions = small(kind, vocab_size=len(tokenizer)), [], ["Why?", "Why not?", "Why?", "How so?"]
    apart = [hfa.trace(model, tokenizer, with_a_fact(), each, max_new_tokens=4) for each in questions]
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(ids[0].numel())):
        together = hfa.trace(model, tokenizer, with_a_fact(), questions, max_new_tokens=4)
    *short_probes, context = read[: read.index(max(read)) + 1]
    assert sum(short_probes) < 16 and context == len(prompt_for(tokenizer, with_a_fact(), "Why?").ids)
    assert sum(read) - sum(short_probes) < context + 50
    for one, other in zip(apart, together, strict=True):
        assert one.answer == other.answer and torch.allclose(
            one._evidence.mean.weights, other._evidence.mean.weights, atol=1e-5
        )


def test_an_encoder_decoder_is_traced_through_its_cross_attention():
    name = "google-t5/t5-small"
    model, eager = (
        AutoModelForSeq2SeqLM.from_pretrained(name, attn_implementation=x) for x in ("flash_scores", "eager")
    )
    tokenizer, context = AutoTokenizer.from_pretrained(name), f"The museum opens at nine. {FACT} Dogs are welcome."
    result = hfa.trace(model, tokenizer, context, QUESTION, answer=FACT, verify=True, overview=True)
    assert result.sources[0].text == FACT and "<html" in result.to_html()
    (chat,) = conversations.chats_about(context, QUESTION, None, None)
    prompt, (_, start, end, _) = prompts.build_prompt(tokenizer, chat, has_encoder=True), result.sources[0]
    ids, labels = torch.tensor([prompt.ids]), torch.tensor([tokenizer(FACT).input_ids[:-1]])
    mask = torch.tensor([[not start < last <= end for _, last in prompt.offsets]])
    whole, hidden = (eager(ids, each, labels=labels, output_attentions=True) for each in (None, mask))
    assert result.sources[0].effect == pytest.approx((hidden.loss - whole.loss).item() * labels.numel(), abs=1e-2)
    maps = whole.cross_attentions
    rows = torch.stack([maps[layer][0, head] for layer, head in result.heads]).mean(0)
    assert torch.allclose(result._evidence.mean.weights, rows[:, : len(result._evidence.mean.keys.tokens)], atol=1e-4)
    assert hfa.trace(model, tokenizer, context, QUESTION, max_new_tokens=4).tokens


def test_a_text_that_is_far_too_long_is_refused_before_it_is_tokenised_whole(model, tokenizer, monkeypatch):
    lengths, encode = [], prompts.encode
    monkeypatch.setattr(
        prompts, "encode", lambda _, text, **o: lengths.append(len(text)) or encode(tokenizer, text, **o)
    )
    with pytest.raises(ValueError, match=r"over [\d,]+ tokens, and this model reads 8,192"):
        hfa.trace(model, tokenizer, "Some words. " * 4_000_000, QUESTION)
    assert sum(lengths) < 200_000


def test_what_is_kept_of_a_long_answer_is_bounded_and_ranks_alike(tokenizer, monkeypatch):
    model, answer = small(vocab_size=len(tokenizer)), with_a_fact()[:400]
    monkeypatch.setattr(ranking, "CLEAR_SHARE", 0)
    whole = hfa.trace(model, tokenizer, with_a_fact(), QUESTION, answer=answer, overview=True)
    monkeypatch.setattr(reader, "_KEPT_CELLS", 1)
    monkeypatch.setattr(reader, "BLOCK_CELLS", 20_000)
    cut = hfa.trace(model, tokenizer, with_a_fact(), QUESTION, answer=answer, overview=True)
    assert [each[:3] for each in cut.sources] == [each[:3] for each in whole.sources]
    assert {(x.weights.shape[1], x.places.shape[1]) for x in cut._evidence.heads} == {
        (16, 16)
    } and '"largest"' in cut.to_html()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"context": " "}, "`context`"),
        ({"question": None}, "`question`"),
        ({"context": ["Text.", 3]}, r"`context\[1\]`"),
        ({"question": ["Why?", "How?"], "answer": "So"}, "2 questions and 1 answers"),
        ({"messages": [{"role": "user", "content": "Why?"}]}, "Leave out `context`"),
        ({"context": None, "question": None, "messages": ["Why?"]}, "`messages` must be"),
        ({"context": None, "question": None, "messages": [{"role": "user", "content": [{"image": 0}]}]}, "than text"),
        ({"max_new_tokens": 0}, "`max_new_tokens`"),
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
