"""How an answer is cut into statements."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_attn_scores.analysis.tracing.statements import statement_spans
from hf_attn_scores.viewer.tokens import pieces_from_ids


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
        ("{'key': 'the dog's shed', 'n': [1, 'b']}", [("key", "the dog's shed"), ("n.0", "1"), ("n.1", "b")]),
        ('{key: "shed", n: 3, at: http://a.b}', [("key", "shed"), ("n", "3"), ("at", "http://a.b")]),
        ('Here it is: ["a", "b"]', [(None, "Here it is:"), ("0", "a"), ("1", "b")]),
        ('Use row["a"] as shown [1, 2].', [(None, 'Use row["a"] as shown [1, 2].')]),
        ("Prof. Ng came on Jan. 5. So did Lee.", [(None, "Prof. Ng came on Jan. 5."), (None, "So did Lee.")]),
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
    assert "".join(pieces_from_ids(tokenizer, tokenizer(text).input_ids, False)) == text
