"""Invented PDF invoices from ReportLab and Chromium, and how often `trace` points a JSON field at its own row.

Each generator reports where it drew each value, so the truth owes nothing to the reader under test.
"""

import html
import io
import json
import random
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from transformers import AutoTokenizer

import hf_attn_scores as hfa
from hf_attn_scores.documents.document import Box, box_of
from hf_attn_scores.documents.pdf import read_pdf
from tests.viewer.browser import chromium

from .extractions import _FAMILY, _GOODS, _TOWNS, _date, _person
from .model import NAME, load
from .timing import table

GENERATORS = "reportlab", "chromium"
SEED = 2  # the reader was tuned on seeds 0 and 1
_WIDTH, _MARGIN = 510, 42  # in points, on A4
_KINDS = "Steel", "Brass", "Nylon", "Copper", "Zinc", "Oak", "Rubber", "Bronze"
_DETAILS = (
    "for outdoor use, packed in boxes with a printed fitting guide",
    "with a matt finish, made to the drawing sent",
)
_TERMS = (
    "Goods remain our property until they are paid for in full, and may be collected if the account falls behind.",
    "Any damage in transit must be reported to the carrier and to us in writing before the goods are put to use.",
    "Returns are accepted only in the original packing, and a charge may be made for putting them back in stock.",
    "Please quote the number of this invoice with each payment, so that we can match it to your account.",
)


class Field(NamedTuple):
    value: str
    line: list[str]  # the words of its own row or line
    box: Box


class Invoice(NamedTuple):
    pdf: bytes
    question: str
    answer: str
    fields: dict[str, Field]


class _Text(NamedTuple):
    """Holds a line or a cell: a value, after a label if it has one."""

    value: str
    path: str = ""
    label: str = ""

    def __str__(self) -> str:
        return self.label + self.value


class _Sheet(NamedTuple):
    """Holds what an invoice says, and the choices of its layout."""

    pairs: list[tuple[list[_Text], list[_Text]]]  # blocks that stand side by side
    rows: list[list[_Text]]  # the headings, the items and the totals
    rules: str  # "grid", "rows" or "none"
    font: str
    size: int
    padding: int
    alignment: str  # of a cell beside a wrapped one
    is_drawn_across: bool  # the blocks are laid out as a table, a line of each at a time
    has_terms_in_columns: bool

    @property
    def widths(self) -> list[float]:
        return [share * _WIDTH for share in (0.46, 0.12, 0.22, 0.2)]


def _sheet(g: random.Random) -> _Sheet:
    def address(key: str, name: str, town: str) -> list[_Text]:
        street = f"{g.randint(2, 240)} {g.choice(_FAMILY)} {g.choice(['Road', 'Lane', 'Street', 'Quay'])}"
        lines = {"name": name, "street": street, "town": f"{g.randint(10000, 99999)} {town}"}
        return [_Text(value, f"{key}.{part}") for part, value in lines.items()]

    towns, company = g.sample(_TOWNS, 2), f"{g.choice(_FAMILY)} {g.choice(['Supplies Ltd', 'Hardware', 'Trading Co'])}"
    seller, buyer = address("seller", company, towns[0]), address("buyer", _person(g), towns[1])
    details = [
        _Text(f"INV-{g.randint(10000, 99999)}", "invoice_number", "Invoice number: "),
        _Text(_date(g), "invoice_date", "Invoice date: "),
        _Text(f"PO-{g.randint(10000, 99999)}", "purchase_order", "Purchase order: "),
    ]
    pairs = g.choice(
        [
            [(details, []), ([_Text("From"), *seller], [_Text("Bill to"), *buyer])],
            [(seller, details), ([_Text("Bill to"), *buyer], [])],
            [(seller, []), ([_Text("Bill to"), *buyer], details)],
        ]
    )
    rows, count, currency = (
        [list(map(_Text, ("Description", "Qty", "Unit price", "Amount")))],
        g.randint(3, 8),
        g.choice(["", "$"]),
    )
    subtotal = 0.0
    for n, (kind, goods, quantity) in enumerate(
        zip(*(g.sample(each, count) for each in (_KINDS, _GOODS, range(2, 99))))
    ):
        price, detail = g.randint(150, 9999) / 100, f" {g.choice(_DETAILS)}" if g.random() < 0.2 else ""
        cells = f"{kind} {goods}{detail}", str(quantity), f"{currency}{price:.2f}", f"{currency}{quantity * price:,.2f}"
        keys = "description", "quantity", "unit_price", "amount"
        rows.append([_Text(cell, f"items.{n}.{key}") for cell, key in zip(cells, keys)])
        subtotal += quantity * price
    for label, key, share in ("Subtotal", "subtotal", 1), ("VAT 20%", "vat", 0.2), ("Total due", "total", 1.2):
        rows.append([_Text(""), _Text(""), _Text(label), _Text(f"{currency}{share * subtotal:,.2f}", key)])
    looks = ("grid", "rows", "none"), ("Helvetica", "Times-Roman"), (9, 10, 11), (2, 4, 6), ("top", "middle", "bottom")
    return _Sheet(pairs, rows, *map(g.choice, looks), g.random() < 0.5, g.random() < 0.5)


def _across(left: list[_Text], right: list[_Text]) -> list[list[_Text]]:
    return [
        [side[n] if n < len(side) else _Text("") for side in (left, right)] for n in range(max(len(left), len(right)))
    ]


def _by_reportlab(sheet: _Sheet) -> tuple[bytes, dict[str, Box]]:
    from reportlab import platypus
    from reportlab.lib.pagesizes import A4
    from reportlab.lib.styles import ParagraphStyle
    from reportlab.pdfbase.pdfmetrics import stringWidth

    boxes = {}

    class Located(platypus.Paragraph):
        def __init__(self, text: _Text, is_right: bool = False, size: int = sheet.size) -> None:
            style = ParagraphStyle("", fontName=sheet.font, fontSize=size, leading=1.2 * size, alignment=2 * is_right)
            super().__init__(html.escape(str(text)), style)
            self.source = text

        def draw(self) -> None:
            super().draw()
            x, y = self.canv.absolutePosition(0, 0)
            width = max(self.getActualLineWidths0(), default=0)
            left = x + (self.width - width if self.style.alignment else 0)
            label = stringWidth(self.source.label, sheet.font, sheet.size)
            boxes[self.source.path] = left + label, A4[1] - y - self.height, left + width, A4[1] - y

    def side_by_side(rows: list[list[Any]], padding: int = 0) -> Any:
        style = [(f"{side}PADDING", (0, 0), (-1, -1), padding) for side in ("TOP", "BOTTOM")]
        return platypus.Table(
            rows, [_WIDTH / 2] * 2, style=[*style, ("VALIGN", (0, 0), (-1, -1), "TOP")], spaceAfter=18
        )

    story = [Located(_Text("INVOICE"), size=20), platypus.Spacer(0, 14)]
    for pair in sheet.pairs:
        across = [list(map(Located, row)) for row in _across(*pair)]
        story.append(side_by_side(across if sheet.is_drawn_across else [[list(map(Located, side)) for side in pair]]))
    style = [(f"{side}PADDING", (0, 0), (-1, -1), sheet.padding) for side in ("TOP", "BOTTOM")]
    style.append(("VALIGN", (0, 0), (-1, -1), sheet.alignment.upper()))
    if sheet.rules != "none":
        style.append(("GRID" if sheet.rules == "grid" else "LINEBELOW", (0, 0), (-1, -1), 0.5, "grey"))
    cells = [[Located(text, column > 0) for column, text in enumerate(row)] for row in sheet.rows]
    terms = [Located(_Text(" ".join(half))) for half in (_TERMS[:2], _TERMS[2:])]
    story.append(platypus.Table(cells, sheet.widths, style=style, spaceAfter=24))
    story += [side_by_side([terms])] if sheet.has_terms_in_columns else terms
    margins = {f"{side}Margin": _MARGIN - 6 for side in ("left", "right", "top", "bottom")}
    platypus.SimpleDocTemplate(output := io.BytesIO(), pagesize=A4, invariant=True, **margins).build(story)
    return output.getvalue(), boxes


def _markup(sheet: _Sheet) -> str:
    def span(text: _Text) -> str:
        return f'{text.label}<span id="{text.path}">{html.escape(text.value)}</span>'

    def rows(cells: list[list[_Text]]) -> str:
        return "".join(f"<tr>{''.join(f'<td>{span(text)}</td>' for text in row)}</tr>" for row in cells)

    def blocks(pair: tuple[list[_Text], list[_Text]]) -> str:
        if sheet.is_drawn_across:
            return f"<table>{rows(_across(*pair))}</table>"
        return f"<section>{''.join('<div>' + '<br>'.join(map(span, side)) + '</div>' for side in pair)}</section>"

    border = {"grid": "border", "rows": "border-bottom", "none": "--unused"}[sheet.rules]
    columns = "".join(f'<col style="width: {width}pt">' for width in sheet.widths)
    return f"""<style>
        @page {{ size: A4; margin: 0 }}
        body {{ margin: {_MARGIN}pt; width: {_WIDTH}pt }}
        body, table {{ font: {sheet.size}pt/1.3 {"sans-serif" if sheet.font == "Helvetica" else "serif"} }}
        table, section {{ width: 100%; margin-bottom: 18pt; border-collapse: collapse; table-layout: fixed }}
        section {{ display: flex; justify-content: space-between }}
        .items td {{ padding: {sheet.padding}pt 6pt; vertical-align: {sheet.alignment}; {border}: 1px solid grey }}
        .items td + td {{ text-align: right }}
        .items tr:first-child {{ font-weight: bold; background: #eee }}
        footer {{ columns: {1 + sheet.has_terms_in_columns}; column-gap: 2em; text-align: justify }}
    </style><h1>Invoice</h1>{"".join(map(blocks, sheet.pairs))}
    <table class="items">{columns}{rows(sheet.rows)}</table><footer>{" ".join(_TERMS)}</footer>"""


def _by_chromium(page: Any, sheet: _Sheet) -> tuple[bytes, dict[str, Box]]:
    page.set_content(_markup(sheet))
    found = page.eval_on_selector_all(
        "span", "all => all.map(each => [each.id, each.getBoundingClientRect().toJSON()])"
    )
    boxes = {path: tuple(0.75 * box[side] for side in ("left", "top", "right", "bottom")) for path, box in found}
    return page.pdf(prefer_css_page_size=True, print_background=True), boxes


def _invoice(g: random.Random, draw: Callable[[_Sheet], tuple[bytes, dict[str, Box]]]) -> Invoice:
    sheet = _sheet(g)
    pdf, boxes = draw(sheet)
    lines = [[text] for pair in sheet.pairs for side in pair for text in side] + sheet.rows
    printed = {
        text.path: Field(text.value, " ".join(map(str, line)).split(), boxes[text.path])
        for line in lines
        for text in line
        if text.path
    }
    header = ["invoice_number", *g.sample(["invoice_date", "purchase_order"], g.randint(0, 2))]
    answer: dict[str, Any] = {key: printed[key].value for key in header}
    fields = {key: printed[key] for key in header}
    for party in ("seller", "buyer"):
        keys = "name", g.choice(["street", "town"])
        answer[party] = {key: printed[f"{party}.{key}"].value for key in keys}
        fields |= {f"{party}.{key}": printed[f"{party}.{key}"] for key in keys}
    answer["items"] = []
    for n, row in enumerate(sorted(g.sample(range(len(sheet.rows) - 4), g.randint(1, 2)))):
        item = {
            key: printed[f"items.{row}.{key}"]
            for key in ("description", g.choice(["quantity", "unit_price"]), "amount")
        }
        answer["items"].append({key: field.value for key, field in item.items()})
        fields |= {f"items.{n}.{key}": field for key, field in item.items()}
    for key in (*g.sample(["subtotal", "vat"], g.randint(0, 1)), "total"):
        answer[key], fields[key] = printed[key].value, printed[key]
    goods = " and ".join(" ".join(item["description"].split()[:2]) for item in answer["items"])
    question = f"Give these as JSON: {', '.join(answer)}. Of the items, give only {goods}."
    return Invoice(pdf, question, json.dumps(answer, indent=2), fields)


def invoices(generator_name: str, count: int, seed: int) -> Iterator[Invoice]:
    g = random.Random(f"{generator_name} {seed}")
    if generator_name == "reportlab":
        return (_invoice(g, _by_reportlab) for _ in range(count))
    with chromium() as browser:
        page = browser.new_page()
        return iter([_invoice(g, lambda sheet: _by_chromium(page, sheet)) for _ in range(count)])


def is_own_line(text: str, field: Field) -> bool:
    """Whether a source has all the words of the field's row or line, and no others."""
    return re.findall(r"[^\s|]+", text) == field.line


def holds(box: Box | None, field: Field) -> bool:
    """Whether a box holds the value. A generator's box includes the space between lines, so 3 points are spared."""
    left, top, right, bottom = field.box
    return box is not None and box[0] <= left + 1 and box[1] <= top + 3 and box[2] >= right - 1 and box[3] >= bottom - 3


def fields_found(generator_name: str, count: int, seed: int) -> Iterator[tuple[bool, bool]]:
    """Gives for each field whether its top source is its own line, and whether that source's box holds the value."""
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    for invoice in invoices(generator_name, count, seed):
        document = read_pdf(invoice.pdf)
        result = hfa.trace(load("flash_scores"), tokenizer, document, invoice.question, answer=invoice.answer)
        for path, field in invoice.fields.items():
            top = result.fields[path].sources[:1]
            yield (
                any(is_own_line(source.text, field) for source in top),
                any(holds(box_of(document, source.start, source.end), field) for source in top),
            )


def invoice_fields(count: int = 20, seed: int = SEED) -> None:
    def row(generator_name: str) -> list[str]:
        found = list(fields_found(generator_name, count, seed))
        counts = *map(sum, zip(*found)), sum(map(all, found))
        return [generator_name, str(len(found)), *(f"{each / len(found):.1%}" for each in counts)]

    header = "made by", "fields", "point at their own row or line", "the box holds the value", "both"
    table("invoice_fields", header, map(row, GENERATORS))
