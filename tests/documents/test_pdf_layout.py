"""A PDF's rows are whole, and its columns do not fuse."""

import collections
import random
import re

import pytest

from benchmarks.invoices import GENERATORS, holds, invoices, is_own_line
from hf_attn_scores.documents.document import box_of
from hf_attn_scores.documents.passages import sentence_spans
from hf_attn_scores.documents.pdf.pages import read_pages

from .pdf_support import across, at, blocks, column, grid, pdf, rule

ITEMS = [("Item", "Qty", "Price"), ("Oak desk", "2", "540.00"), ("Lamp", "", "34.50"), ("", "Total", "574.50")]
ROWS = ["| Item | Qty | Price |", "| Oak desk | 2 | 540.00 |", "| Lamp |  | 34.50 |", "|  | Total | 574.50 |"]
SELLER = ["Northwind Ltd", "12 Dock Road", "Leeds LS1 4AB"]
BUYER = ["Kestrel Studio", "88 Mill Lane", "York YO1 7HH"]
DETAILS = ["Number: INV-7", "Date: 2 May 2024", "Due: 1 June 2024"]
LEFT = [
    "The tenant shall keep the flat in good",
    "order and shall pay the rent on the first",
    "day of each month, by bank transfer.",
]
RIGHT = [
    "The owner shall insure the building and",
    "shall mend the roof within ten days of",
    "being told that it has begun to leak.",
]


@pytest.mark.parametrize("rules", ["", grid([15, 145, 245, 330], range(18, 91, 18))], ids=["unruled", "ruled"])
def test_each_row_is_a_source_and_an_empty_cell_keeps_its_place(rules):
    document = read_pages(pdf(across([20, 150, 250], 30, ITEMS, 18) + rules))
    assert [document[start:end] for start, end in sentence_spans(document)] == ROWS


def test_a_first_row_with_empty_cells_keeps_its_columns():
    content = across([20, 150, 250], 30, [("Delivery", "", "45.90"), ("Lamp", "6", "34.50")], 28)
    assert blocks(pdf(content)) == ["| Delivery |  | 45.90 |", "| Lamp | 6 | 34.50 |"]


def test_a_rule_parts_cells_that_nearly_touch():
    content = across([20, 40], 30, [("120", "500"), ("340", "600")], 18) + grid([18, 38.5, 60], [18, 36, 54])
    assert blocks(pdf(content)) == ["| 120 | 500 |", "| 340 | 600 |"]


def test_cells_a_space_apart_are_told_by_the_other_rows():
    rows = [("Name", "Age", "Town"), ("Ada Byrne", "134", "Leeds"), ("Bo", "5", "York")]
    assert blocks(pdf(across([20, 110, 131], 30, rows))) == [f"| {' | '.join(row)} |" for row in rows]


def test_a_cell_that_spans_rows_or_columns_is_in_each():
    rows = [("Town", "Year", "Rent"), ("Leeds", "2023", "940"), ("", "2024", "990"), ("York", "Not let", "")]
    rules = grid([15, 145], [18, 36, 72, 90]) + grid([145, 245, 330], [18, 36, 54, 72]) + grid([145, 330], [72, 90])
    document = read_pages(pdf(across([20, 150, 250], 30, rows, 18) + rules))
    expected = ["| Leeds | 2023 | 940 |", "| Leeds | 2024 | 990 |", "| York | Not let | Not let |"]
    assert document.splitlines()[1:4] == expected
    assert box_of(document, *document._blocks[2][:2])[1] > 54


def test_rows_with_no_rule_between_them_stay_apart_in_a_ruled_table():
    rows = [("Item", "Qty", "Price"), ("Desk", "2", "540.00"), ("Lamp", "6", "34.50"), ("Rug", "1", "80.00")]
    content = across([20, 150, 250], 30, rows, 18) + grid([15, 145, 245, 330], [18, 36, 120])
    assert blocks(pdf(content)) == [f"| {' | '.join(row)} |" for row in rows]


@pytest.mark.parametrize("offset", [0, 6, 12], ids=["top", "middle", "bottom"])
def test_a_wrapped_cell_stays_in_its_row(offset):
    xs = [20, 150, 250]
    wrapped = column(20, 48, ["Standing desk with", "Oak top"]) + across(xs[1:], 48 + offset, [("2", "540.00")])
    content = across(xs, 30, ITEMS[:1]) + wrapped + across(xs, 78, [("Lamp", "6", "34.50")])
    assert blocks(pdf(content)) == [ROWS[0], "| Standing desk with Oak top | 2 | 540.00 |", "| Lamp | 6 | 34.50 |"]


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("height", [2, 3, 5])
def test_a_centred_wrapped_cell_under_a_centred_heading_keeps_the_empty_cells(place, height):
    rows = [[["Rent"], "940.00", "", "60.00"], [["Pay"], "", "200.00", "260.00"], [["Gas"], "30.00", "", "230.00"]]
    rows[place][0] = ["Refund from the", *["shop at the corner"] * (height - 1)]
    content, y = across([55, 130, 180, 230], 30, [("Item", "Debit", "Credit", "Balance")]), 50
    for lines, *amounts in rows:
        content += column(20, y, lines) + across([130, 180, 230], y + 6 * (len(lines) - 1), [amounts])
        y += 12 * len(lines) + 8
    expected = [f"| {' | '.join([' '.join(lines), *amounts])} |" for lines, *amounts in rows]
    assert blocks(pdf(content)) == ["| Item | Debit | Credit | Balance |", *expected]


@pytest.mark.parametrize(
    ("lines", "text"),
    [
        (["1,234,567.", "89"], "1,234,567.89"),
        (["$1,234,56", "7.89"], "$1,234,567.89"),
        (["1.234.567,8", "9"], "1.234.567,89"),
        (["12,500", "300"], "12,500; 300"),
        (["120.50", "3.00"], "120.50; 3.00"),
        (["12345", "678"], "12345; 678"),
    ],
)
def test_an_amount_that_wraps_in_its_cell_is_whole_and_two_stay_apart(lines, text):
    content = at(20, 30, "Total") + column(80, 30, lines) + across([20, 80], 60, [("Tax", "12.00")])
    assert blocks(pdf(content + grid([15, 75, 140], [18, 48, 66]))) == [f"| Total | {text} |", "| Tax | 12.00 |"]


def test_a_note_across_a_table_does_not_shift_the_rows_below_it():
    note = "The goods below are sent on from our other warehouse"
    content = across([20, 150, 250], 30, [*ITEMS[:2], (note,), ("Rug", "1", "80.00"), *ITEMS[2:]], 18)
    assert blocks(pdf(content)) == [*ROWS[:2], note, "| Rug | 1 | 80.00 |", *ROWS[2:]]


def test_a_table_that_is_drawn_a_column_at_a_time_is_read_across():
    content = "".join(column(x, 30, cells, 18) for x, cells in zip([20, 150, 250], zip(*ITEMS)))
    assert blocks(pdf(content)) == ROWS


def test_a_table_of_words_is_not_taken_for_two_blocks():
    rows = [("Name", "Town"), ("Ada Byrne", "Leeds"), ("Hiro Novak", "York")]
    assert blocks(pdf(across([20, 150], 30, rows))) == [f"| {name} | {town} |" for name, town in rows]


@pytest.mark.parametrize("is_drawn_across", [False, True])
@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        (SELLER, BUYER, SELLER + BUYER),
        (SELLER, DETAILS, SELLER + DETAILS),
        (LEFT, RIGHT, [" ".join(LEFT), " ".join(RIGHT)]),
    ],
    ids=["addresses", "details", "prose"],
)
def test_columns_are_read_one_after_the_other(left, right, expected, is_drawn_across):
    columns = (
        across([20, 210], 60, zip(left, right)) if is_drawn_across else column(20, 60, left) + column(210, 60, right)
    )
    content = at(20, 20, "Running head") + columns + across([20, 210, 300], 120, ITEMS, 18) + at(20, 280, "Page 1 of 2")
    assert blocks(pdf(content)) == ["Running head", *expected, *ROWS, "Page 1 of 2"]


def test_framed_addresses_are_read_one_after_the_other():
    content = column(20, 30, SELLER) + column(210, 30, BUYER) + grid([15, 200, 400], [15, 65])
    assert blocks(pdf(content)) == SELLER + BUYER


def test_a_label_stays_with_its_value():
    leaders = column(20, 30, [f"Rent {'.' * 60} 940", f"Deposit {'. ' * 30}2,500"])
    tabbed = column(20, 90, ["Tenant:", "Town:"]) + column(200, 90, ["Ada Byrne", "Leeds"])
    assert blocks(pdf(leaders + tabbed)) == ["Rent ... 940", "Deposit ... 2,500", "Tenant: Ada Byrne", "Town: Leeds"]


def test_list_items_stay_apart_and_their_wrapped_lines_join():
    items = across([20, 40], 30, [("1.", LEFT[0]), ("", LEFT[1]), ("2.", RIGHT[0]), ("", RIGHT[1])])
    assert blocks(pdf(items)) == [f"1. {LEFT[0]} {LEFT[1]}", f"2. {RIGHT[0]} {RIGHT[1]}"]


@pytest.mark.parametrize("generator_name", GENERATORS)
def test_each_field_of_an_invoice_is_in_a_source_of_its_own_with_its_box(generator_name):
    for invoice in invoices(generator_name, 6, seed=0):
        document = read_pages(invoice.pdf)
        spans = sentence_spans(document)
        for field in invoice.fields.values():
            assert any(is_own_line(document[a:b], field) and holds(box_of(document, a, b), field) for a, b in spans)


def scattered(generator):
    """Draws numbers that are all different among words and rules, and gives where each starts."""
    content, places, numbers = "", {}, iter(generator.sample(range(1000, 9999), 200))
    y = 10
    while (y := y + generator.choice([11, 12, 14, 20, 35])) < 290:
        x = generator.choice([10, 10, 10, 60, 200])
        while x < 400:
            number, words = str(next(numbers)), generator.choice(["", "", "Due: ", "and so on to ", "Oak desk "])
            content += at(x, y, f"{words}{number}", generator.choice([8, 10, 10]))
            places[number] = x, y
            x += generator.choice([90, 90, 130, 400])
    xs, ys = (sorted(generator.sample(range(5, most, 5), 4)) for most in (500, 300))
    return content + generator.choice(["", grid(xs, ys), rule(xs[0], 0, xs[0], 300)]), places


@pytest.mark.parametrize("seed", range(40))
def test_no_layout_loses_changes_or_misplaces_a_number(seed):
    content, places = scattered(random.Random(seed))
    document = read_pages(pdf(content))
    assert set(re.findall(r"\d+", document)) == set(places)
    assert all(a.end <= b.start for a, b in zip(document._words, document._words[1:]))
    boxed = collections.Counter()
    for start, end, (left, top, _, bottom) in document._words:
        for number in re.findall(r"\d+", document[start:end]):
            boxed[number] += 1
            assert -1 < left - places[number][0] < 70 and top < places[number][1] < bottom
    assert boxed == collections.Counter(places.keys())
