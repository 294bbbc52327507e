"""How a context is cut into sources."""

import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_attn_scores.documents.document import Part, document_of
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


@pytest.mark.parametrize(
    "sentences",
    [
        ["Prof. Ng came on Jan. 5 with Lee et al. (2020) and left.", "See Fig. 3.", "The code is 4471.", "Type it."],
        [
            "Wir ziehen am 3. Mai um.",
            "Das kostet ca. 90 €, z. B. in Haus Nr. 4.",
            "Er sagt: „Das geht.“",
            "Gut.",
        ],
        ["他说“钥匙在楼上。”", "每人可以借五本书。", "再见"],
        ["هل المكتبة مفتوحة؟", "نعم."],
        ["Он уехал в 2020 г. на юг.", "Всё."],  # noqa: RUF001
        ["It was built in 1923.¹", "It holds ships.^(a)", "Dogs 🙂 stay out."],
        ["He said so.", "1823 was the end.", "We ate.[1]", "Ask Max.", "Go."],
        ["He wrote a book (in Latin.", "It sold well.", "So did a second (in Greek)."],
        ['She said, "I was a nurse.', 'Now I am not."', '("Why?")', "'Ask Ada's son.'", "(It was late.)", "We left."],
        ["Towns grew after World War II.", "The roads came with the cars."],
        ["Il dit oui.", "« Bonjour à tous. »", "Puis il part."],
    ],
)
def test_abbreviations_ordinals_quotes_and_footnote_marks_stay_in_their_sentence(sentences):
    assert pieces(" ".join(sentences)) == sentences


def test_a_quotation_with_no_space_before_it_keeps_its_marks():
    assert pieces("他走了。“再见。”她说。「好。」") == ["他走了。", "“再见。”", "她说。", "「好。」"]


def test_full_lines_with_no_stop_among_them_are_a_list():
    lines = ["Hours", "The pool opens at seven on every day of the week", "The sauna closes at five on all weekdays"]
    assert pieces("\n".join(lines)) == lines


def test_a_file_s_own_blocks_are_not_guessed_again():
    document = document_of([Part("St. Anne. Old", is_whole=True, ending=" "), Part("Name: A\nb: Cy. Next one.")])
    assert pieces(document) == ["St. Anne. Old", "Name: A\nb: Cy.", "Next one."]
