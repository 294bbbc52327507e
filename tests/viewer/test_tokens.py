"""Tokens become their text, whatever the vocabulary and the script."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import hf_attn_scores as hfa
from hf_attn_scores.viewer.tokens import pieces_from_ids, pieces_from_names

from .pages import told

TEXTS = ["你好世界。鑫淼在这里", "สวัสดีครับผมชื่อสมชาย", "Привет", "مرحبا بالعالم", "naïve café 🙂", "こんにちは"]


@pytest.mark.parametrize(
    ("tokens", "text"),
    [
        (["The", "Ġcaf", "Ã", "©", "Ċ"], "The café\n"),
        (["def", "Ġf", "Ċ", "    ", "Ã©"], "def f\n    é"),
        (["½ł", "å¥½", "ä¸", "ĸ", "çķ"], "\ufffd\ufffd好世\ufffd"),  # noqa: RUF001
        (["<|startoftext|>", "a</w>", "caf", "Ã©</w>"], "<|startoftext|>a café "),
        (["▁The", "▁ca", "t", "<0x0A>"], " The cat\n"),
        (["<s>", "你", "<0xE9>", "<0x91>", "<0xAB>", "<0xE6>", "<0xB7>", "<0xBC>"], "<s>你鑫淼"),
        (["[CLS]", "the", "ca", "##t"], "[CLS] the cat"),
        (["[CLS]", "你", "好", "。", "[SEP]"], "[CLS]你好。[SEP]"),
        (["déjà", "vu", "für", "groß"], "déjà vu für groß"),
        (["The", " cat"], "The cat"),
        ([b"caf", b"\xc3", b"\xa9"], "café"),
    ],
)
def test_a_vocabulary_s_names_read_as_text(tokens, text):
    assert "".join(pieces_from_names(tokens)) == text and len(pieces_from_names(tokens)) == len(tokens)


@pytest.fixture(scope="module")
def gpt2():
    return AutoTokenizer.from_pretrained("openai-community/gpt2")


@pytest.mark.parametrize("text", TEXTS)
def test_byte_level_tokens_with_no_space(gpt2, tokenizer, text):
    for each in (gpt2, tokenizer):
        assert "".join(pieces_from_names(each(text).tokens())) == text


@given(st.text(st.characters(categories=["L", "N", "So"]) | st.just(" "), min_size=1, max_size=40))
def test_each_character_goes_to_the_token_that_ends_it(gpt2, text):
    ids = gpt2(text).input_ids
    pieces = pieces_from_ids(gpt2, ids)
    for end in range(1, len(ids) + 1):
        assert "".join(pieces[:end]) == gpt2.decode(ids[:end]).rstrip("\ufffd") or "\ufffd" in text


def test_the_induction_figure_comes_from_the_tokens_and_not_from_their_text(gpt2):
    tokens = gpt2("鑫淼焱垚" * 2).tokens()
    period = len(tokens) // 2
    copying = torch.eye(len(tokens)).roll(1 - period, 1)
    assert "" in pieces_from_names(tokens) and told(copying, tokens)[0]["sheets"][0]["figures"]["induction"] == 1
    decoded = [gpt2.convert_tokens_to_string([each]) for each in tokens]
    assert told(copying, decoded)[0]["sheets"][0]["figures"]["induction"] is None


def test_part_of_a_character_is_never_joined_to_another_in_a_slice(gpt2):
    tokens, q = gpt2("鑫淼").tokens(), torch.zeros(1, 1, 6, 4)
    keys, _ = told(hfa.attention(q, q, q)[1][..., [0, 3, 4, 5]], tokens)[0]["axes"]
    assert keys["tokens"] == ["\ufffd", "", "", "淼"]
