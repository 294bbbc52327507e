"""A head's examples are those that a search of every eager row finds."""

import itertools
import pickle

import pandas as pd
import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import hf_attn_scores as hfa

from ..support.models import pair, small
from ..support.texts import manual

GPT2 = "openai-community/gpt2"
TEXTS = ["one two three one two four one two", "a b", "", None, "to be or not to be that is it", "鑫淼 and 鑫淼", "x"]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(GPT2)


@torch.no_grad()
def searched(eager, tokenizer, texts, heads):
    """For each head and score, each text's best (score, row, position, key), in order."""
    found = {}
    for number, text in enumerate(texts):
        ids, best = tokenizer(text or "").input_ids, {}
        maps = ids and eager(torch.tensor([ids]), output_attentions=True).attentions
        for (layer, head), i in itertools.product(heads, range(2, len(ids))):
            row, earlier = maps[layer][0, head, i], [j for j in range(1, i) if ids[j - 1 : j + 1] == ids[i - 1 : i + 1]]
            scores = {
                "entropy": (-torch.xlogy(row, row).sum(), row.argmax()),
                "sink_mass": (1 - row.sum(), row.argmax()),
                "mean_distance": (row @ (torch.arange(len(ids)) - i).abs().float(), row.argmax()),
                "first_token_mass": (row[0], 0),
                "previous_token": (row[i - 1], i - 1),
                **({"induction": (row[earlier[-1] + 1], earlier[-1] + 1)} if earlier else {}),
            }
            for name, (score, key) in scores.items():
                if score > best.get((layer, head, name), [1e-4])[0]:
                    best[layer, head, name] = float(score), number, i, int(key)
        for name, own in best.items():
            found.setdefault(name, []).append(own)
    return {name: sorted(own, reverse=True) for name, own in found.items()}


def assert_as_searched(row, expected, count):
    for name, examples in row.examples.items():
        own = expected.get((row.layer, row.head, name), [])[:count]
        assert [(x.row, x.query.position, x.key.position) for x in examples] == [each[1:] for each in own]
        assert [x.score for x in examples] == pytest.approx([each[0] for each in own], abs=1e-4)


@pytest.mark.parametrize("kind", ["gpt_oss", "bert"])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_examples_equal_a_search_with_eager(tokenizer, kind, batch_size):
    model, eager = pair(kind, vocab_size=len(tokenizer), sliding_window=9)  # under a shorter one, repeats tie
    profile = hfa.profile_heads(model, tokenizer, iter(TEXTS), examples=2, batch_size=batch_size, progress=False)
    expected = searched(eager, tokenizer, TEXTS, [row[:2] for row in profile])
    for row in profile:
        assert list(row.examples) == list(row._fields[2:])
        assert_as_searched(row, expected, 2)
        assert all(str(x.query) in TEXTS[x.row] and x.query.token for own in row.examples.values() for x in own)


def test_gpt2_s_head_5_5_completes_repeated_phrases(tokenizer):
    model, eager = (
        AutoModelForCausalLM.from_pretrained(GPT2, attn_implementation=x) for x in ("flash_scores", "eager")
    )
    texts = [" ".join(manual()[first : first + 400].split()) for first in range(0, 24 * 2000, 2000)]
    row = hfa.profile_heads(model, tokenizer, texts, examples=5, progress=False)[5 * 12 + 5]
    assert_as_searched(row, searched(eager, tokenizer, texts, [(5, 5)]), 5)
    for example in row.examples["induction"]:
        ids, here, there = tokenizer(texts[example.row]).input_ids, example.query.position, example.key.position
        assert ids[here - 1 : here + 1] == ids[there - 2 : there] and example.score > 0.9
        assert example.key.before.endswith(example.query.token)


def test_what_is_kept_does_not_grow_with_the_texts(tokenizer):
    model = small(vocab_size=len(tokenizer))
    sizes = [
        len(pickle.dumps(hfa.profile_heads(model, tokenizer, texts, examples=5, progress=False)))
        for count, length in ((40, 300), (400, 600))
        for texts in [(" ".join(manual()[50 * n : 50 * n + length].split()) for n in range(count))]
    ]
    assert sizes[1] < 1.5 * sizes[0]


def test_examples_are_stored_and_leave_the_table_as_it_is(tokenizer):
    model = small(vocab_size=len(tokenizer))
    plain, kept = (hfa.profile_heads(model, tokenizer, TEXTS, examples=n, progress=False) for n in (0, 1))
    assert pd.DataFrame(kept).equals(pd.DataFrame(plain)) and plain[0].examples == {} != kept[0].examples
    assert pickle.loads(pickle.dumps(kept)).to_html() == kept.to_html()
    with pytest.raises(ValueError, match="`examples` must be an integer of 0 or more"):
        hfa.profile_heads(model, tokenizer, TEXTS, examples=-1)


def test_an_encoder_of_t5_is_profiled_and_half_a_character_is_named(tokenizer):
    encoder = AutoModel.from_pretrained("google-t5/t5-small", attn_implementation="flash_scores").get_encoder()
    assert len(hfa.profile_heads(encoder, tokenizer, ["a b a b"], examples=1, progress=False)) == 48
    with pytest.raises(ValueError, match=r"Row 1 .* half of a character"):
        hfa.profile_heads(encoder, tokenizer, ["a", "a \ud83d b"], progress=False)
