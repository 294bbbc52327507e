"""How a context is cut into sources, and an answer into statements."""

import json
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_attn_scores.analysis.tracing.replies import token_texts
from hf_attn_scores.analysis.tracing.statements import statement_spans
from hf_attn_scores.documents.passages import sentence_spans

PROSE = [
    "The harbour office, which opened under Governor Whitlock in 1911, keeps these hours: nine to five on weekdays.",
    "Visitors from London, Paris and New York often ask for Captain Adeyemi, who earned 12,500 a year and has retired.",
    "Nobody minds.",
]


def pieces(text):
    return [text[start:end] for start, end in sentence_spans(text)]


def test_sentences():
    text = 'Dr. Li paid 3.50, e.g. Monday. "Why?" she said. It\nwraps!\n\nTitle\n- one\n- two\n\n你好。再见'
    expected = ["Dr. Li paid 3.50, e.g. Monday.", '"Why?" she said.', "It\nwraps!", "Title", "- one", "- two"]
    assert pieces(text) == [*expected, "你好。", "再见"]


@pytest.mark.parametrize(
    "lines",
    [
        [
            "ORDER 88",
            "Buyer: Fen Pottery Ltd",
            "Ship to: 14 Long Causeway Road, Upper Harbour, Dundee",
            "Total: 1,040.00",
        ],
        ["name: ada", "role: keeper of the north gate and of the boiler room.", "age: 31"],
        [
            "# Boats",
            "| Boat | Berth |",
            "|---|---|",
            "| St. Anne. Old | 4 |",
            "Rules",
            "1) Tie up",
            "2. Pay. ",
            "a) Go",
        ],
        [
            "id,name,town,note",
            "1,Ada Byrne,Cork,likes the sea and the long grey hills",
            "2,Lars Novak,Graz,likes trains",
        ],
        ["Item\tCount", "oak boards\t40", "pine boards\t12"],
        ["Hinges, brass, the large kind       40      12.50", "Brackets, steel, the small kind     12       3.20"],
        [f"2026-03-0{day} 10:00:00 INFO the worker has started and is waiting" for day in (1, 2, 3)],
        ["apples", "pears", "plums"],
        ["Introduction", "This report describes the harbour and all of the boats that use it."],
    ],
    ids=["form", "lower case", "markdown", "csv", "tsv", "columns", "log", "bare list", "heading"],
)
def test_rows_form_lines_headings_and_items_are_sources_of_their_own(lines):
    assert pieces("\n".join(lines) + "\n") == [line.strip() for line in lines]


@given(st.integers(44, 120), st.sampled_from(["", "   "]))
def test_hard_wrapped_prose_joins(width, indent):
    text = textwrap.fill(" ".join(PROSE), width, initial_indent=indent, subsequent_indent=indent)
    assert [" ".join(each.split()) for each in pieces(text)] == PROSE


@given(
    st.lists(
        st.sampled_from(["a", "B", ". ", "\n", " ", "。", '"', "x" * 300, "🙂", "|", "1) ", "\f", "\r", ": "]),
        max_size=40,
    ).map("".join)
)
def test_sentences_are_short_and_lose_nothing(text):
    assert "".join("".join(pieces(text)).split()) == "".join(text.split())
    assert all(0 < len(each) <= 500 and each == each.strip() for each in pieces(text))


def statements(answer):
    return [(path, answer[start:end]) for start, end, path in statement_spans(answer)]


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return [(".".join(map(str, path)), value)]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [leaf for key, each in items for leaf in leaves(each, (*path, key))]


_scalars = st.none() | st.booleans() | st.integers() | st.text('a ,:"{]\\é\n', max_size=6).map(str.strip)
_keys = st.text('ab"é', min_size=1, max_size=3)
_values = st.recursive(_scalars, lambda each: st.lists(each, max_size=3) | st.dictionaries(_keys, each, max_size=3))


@given(st.dictionaries(_keys, _values, min_size=1, max_size=4), st.sampled_from([None, 2]), st.booleans())
def test_every_json_value_is_a_statement_with_its_path(value, indent, is_fenced):
    text = json.dumps(value, indent=indent)
    found = statements(f"Sure:\n```json\n{text}\n```\nDone." if is_fenced else text)
    expected = [
        (path, json.dumps(leaf)[1:-1] if isinstance(leaf, str) else json.dumps(leaf)) for path, leaf in leaves(value)
    ]
    assert found == ([(None, "Sure:"), *expected, (None, "Done.")] if is_fenced else expected)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ('{"a": [1, {"b": "cut of', [("a.0", "1"), ("a.1.b", "cut of")]),
        ('{"total": 2,180.00, "n": [100,200]}', [("total", "2,180.00"), ("n.0", "100"), ("n.1", "200")]),
        ('{"a": "x" // why\n "b": 3 euros,}', [("a", "x"), ("b", "3 euros")]),
        ('[{"a": 1}, "b"]', [("0.a", "1"), ("1", "b")]),
        ("It rains [1]. Use {braces}.", [(None, "It rains [1]."), (None, "Use {braces}.")]),
        ("1. One\n2. Two\n\n---", [(None, "1. One"), (None, "2. Two")]),
    ],
)
def test_answers_as_models_write_them(answer, expected):
    assert statements(answer) == expected


@given(st.text('{}[]":, a1\n`', max_size=30))
def test_any_answer_gives_statements_in_order(answer):
    bounds = [bound for start, end, _ in statement_spans(answer) for bound in (start, end)]
    assert bounds == sorted(bounds) and all(0 <= each <= len(answer) for each in bounds)


@given(st.text("aB .\n é你🙂👩‍", max_size=20))
def test_a_reply_s_pieces_join_to_its_text(tokenizer, text):
    assert "".join(token_texts(tokenizer, tokenizer(text).input_ids, False)) == text
