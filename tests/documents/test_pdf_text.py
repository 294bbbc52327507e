"""A PDF's text is what a person sees on its pages, with no number changed."""

import pytest

from hf_attn_scores.documents.document import box_of
from hf_attn_scores.documents.pdf.pages import read_pages

from .pdf_support import at, blocks, column, pdf, rule, stream, with_letters

SEEN = at(20, 30, "Seen")
FORM = "/AcroForm << /Fields [4 0 R] /DA (/F 10 Tf 0 g) /DR << /Font << /F 3 0 R >> >> >>"


def shown(operators):
    return f"BT /F 10 Tf 20 200 Td {operators} ET "


def look(text):
    return stream(
        f"BT /F 10 Tf 2 6 Td ({text}) Tj ET", "/Subtype /Form /BBox [0 0 120 20] /Resources << /Font << /F 3 0 R >> >>"
    )


def annotated(entries, *more, content=None, catalog=FORM, page=""):
    annotation = f"<< /Type /Annot /Rect [70 194 190 214] {entries} >>"
    content = at(20, 100, "Tenant:") if content is None else content
    return pdf(content, catalog=catalog, page=f"/Annots [4 0 R] {page}", more=[annotation, *more])


def picture(box):
    return f"q {box} cm BI /W 16 /H 1 /BPC 1 /CS /G /F /AHx ID 5555> EI Q\n"


@pytest.mark.parametrize(
    ("operators", "text"),
    [
        ("(It holds 10) Tj /F 7 Tf 4 Ts (3) Tj /F 10 Tf 0 Ts ( litres) Tj", "It holds 10³ litres"),
        ("(10) Tj 4 Ts (3) Tj", "10³"),
        ("(Rent is 940) Tj /F 6 Tf 4 Ts (1,2) Tj", "Rent is 940^(1,2)"),
        ("/F 6 Tf 4 Ts (1) Tj /F 10 Tf 0 Ts (2021 estimate) Tj", "¹2021 estimate"),
        ("(H) Tj /F 7 Tf -2 Ts (2) Tj /F 10 Tf 0 Ts (O) Tj", "H₂O"),
        ("(the 1) Tj /F 7 Tf 4 Ts (st) Tj", "the 1st"),
        ("/F 6 Tf 3 Ts ($) Tj /F 10 Tf 0 Ts (19) Tj /F 6 Tf 3 Ts (99) Tj", "$19⁹⁹"),
        ("/F 22 Tf ($19) Tj /F 10 Tf (99) Tj", "$19 99"),
        ("(For the year ) Tj [(2) -300 (0) -300 (2) -300 (4)] TJ", "For the year 2024"),
        ("[(Count) -300 (1) -300 (2) -300 (3)] TJ", "Count 1 2 3"),
        ("2 Tc (TOTAL 1250) Tj", "TOTAL 1250"),
        ("[(12) -280 (500)] TJ", "12 500"),
        ("[(caf) (e) 450 (\xb4)] TJ", "café"),
    ],
)
def test_numbers_read_as_they_are_printed(operators, text):
    assert blocks(pdf(shown(operators))) == [text]


def test_letters_that_are_placed_one_by_one_and_wide_apart_are_one_number():
    assert blocks(pdf("".join(at(20 + 8.5 * n, 100, digit) for n, digit in enumerate("2024")))) == ["2024"]


def test_a_space_survives_among_letters_that_are_placed_one_by_one():
    assert blocks(pdf("".join(at(x, 100, each) for x, each in zip([20, 25.56, 31.12, 39.2], "350g")))) == ["350 g"]


def test_hidden_words_do_not_cut_a_line_into_cells():
    assert blocks(pdf(shown("(Pay the ) Tj 1 g (unseen words here ) Tj 0 g (Rent now) Tj"))) == ["Pay the Rent now"]


@pytest.mark.parametrize(
    ("font", "text", "is_guess"),
    [("BAAAAA+OpenSymbol", "±5 μ", True), ("SymbolMT", "±5 μ", False), ("SegoeUISymbol", "\ufffd5 m", True)],
)
def test_the_codes_of_the_symbol_font_read_as_their_signs(font, text, is_guess):
    document = read_pages(with_letters(at(20, 100, "X5 m"), {"X": "\uf0b1", "m": "m"}, f"/BaseFont /{font}"))
    assert (document.strip(), bool(document.unread)) == (text, is_guess)


def test_a_rule_through_text_marks_it_and_an_underline_does_not():
    content = at(20, 100, "4032") + rule(20, 97, 31, 97) + at(20, 140, "Paid") + rule(20, 141.5, 42, 141.5)
    assert blocks(pdf(content)) == ["~~40~~ 32", "Paid"]


def test_the_outline_of_a_letter_does_not_strike_it_out():
    assert blocks(pdf(at(20, 100, "e") + "20 203 m 25 203 l 25 207 20 207 20 203 c S")) == ["e"]


def test_a_strike_out_annotation_marks_text():
    entries = "/Subtype /StrikeOut /QuadPoints [19 209 54 209 19 197 54 197]"
    assert blocks(annotated(entries, content=at(20, 100, "Was 40 now 32"), catalog="")) == ["~~Was 40~~ now 32"]


@pytest.mark.parametrize(
    "hidden",
    [
        at(20, 60, "white 12.5", state="1 g"),
        at(20, 60, "nearly white", state="0.99 g"),
        at(20, 60, "no ink", state="3 Tr"),
        at(20, 60, "clear", state="/Clear gs"),
        at(600, 60, "off the page"),
        at(20, 60, "a speck", size=0.5),
        at(20, 30, "under", state="1 g"),
        at(20.3, 30, "Seen"),
        at(20, 60, "redacted") + "15 235 80 16 re f ",
        f"q 0 0 5 5 re W n {at(20, 60, 'clipped')} Q ",
        f"/OC /Off BDC {at(20, 60, 'in a layer')} EMC ",
    ],
)
def test_what_cannot_be_seen_is_left_out(hidden):
    data = pdf(
        hidden + SEEN,
        catalog="/OCProperties << /OCGs [4 0 R] /D << /OFF [4 0 R] >> >>",
        resources="/Properties << /Off 4 0 R >> /ExtGState << /Clear << /ca 0 >> >>",
        more=["<< /Type /OCG /Name (Off) >>"],
    )
    assert blocks(data) == ["Seen"]


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("15 235 80 16 re f " + at(20, 60, "on black", state="1 g"), "on black"),
        (at(20, 60, "940") + "q 1 g 15 235 80 16 re f Q " + at(20, 60, "990"), "990"),
        (at(20, 60, "Rent 940") + "q 1 g 43 235 80 16 re f Q " + at(43.9, 60, "990"), "Rent 990"),
        (at(20.4, 60.4, "halo", state="1 g") + at(20, 60, "halo"), "halo"),
        (at(20, 60, "1.5", size=4, state="0.7 g"), "1.5"),
    ],
)
def test_what_can_be_seen_is_kept(content, text):
    assert blocks(pdf(content)) == [text]


def test_a_number_that_is_cut_off_is_reported():
    document = read_pages(pdf(f"q 0 0 36.5 300 re W n {at(20, 60, '123456')} Q"))
    assert (document, document.unread) == (
        "123\n\f",
        ("the hidden ends of words or numbers that are cut off (page 1)",),
    )


def test_the_ocr_layer_of_a_scan_is_read_and_reported():
    document = read_pages(pdf(picture("200 0 0 100 0 200") + at(20, 60, "Scanned words", state="3 Tr")))
    assert document == "Scanned words\n\f"
    assert "OCR" in document.unread[0]


def test_hidden_text_over_a_picture_is_not_taken_for_ocr():
    content = picture("200 0 0 50 0 200") + at(20, 80, "Obey", state="3 Tr") + at(20, 30, "A page of real text")
    assert blocks(pdf(content)) == ["A page of real text"]


@pytest.mark.parametrize(
    ("entries", "more", "text"),
    [
        ("/FT /Tx /V (Ada Byrne) /AP << /N 5 0 R >>", [look("Ada Byrne")], "Tenant: Ada Byrne"),
        ("/FT /Tx /V (Ada Byrne)", [], "Tenant: Ada Byrne"),
        ("/FT /Tx /V (1200) /AP << /N 5 0 R >>", [look("$1,200.00")], "Tenant: $1,200.00"),
        ("/FT /Tx /V (90210) /MaxLen 5 /Ff 16777216", [], "Tenant: 90210"),
        ("/FT /Tx /V (abc) /Ff 8192", [], "Tenant: ***"),
        ("/FT /Tx /V (Ada) /F 2", [], "Tenant:"),
        ("/FT /Tx /V (Ada) /F 32", [], "Tenant:"),
        ("/FT /Tx", [], "Tenant:"),
        ("/FT /Btn /V /Yes /AS /Yes /AP << /N << /Yes 5 0 R >> >>", [look("4")], "Tenant: [x]"),
        ("/FT /Btn /V /Yes", [], "Tenant: [x]"),
        ("/FT /Btn /Ff 32768 /V /Off /AS /Off /AP << /N << /A 5 0 R >> >>", [look("l")], "Tenant: [ ]"),
        ("/FT /Ch /Ff 131072 /V (b) /Opt [[(a) (Ada)] [(b) (Bruno)]]", [], "Tenant: Bruno"),
        ("/FT /Ch /V (Bruno) /Opt [(Ada) (Bruno)]", [], "Tenant: [ ] Ada [x] Bruno"),
    ],
)
def test_a_field_is_read_beside_its_label(entries, more, text):
    assert blocks(annotated(f"/Subtype /Widget /T (tenant) {entries}", *more)) == [text]


def test_a_field_is_read_when_the_file_has_lost_its_form():
    assert blocks(annotated("/Subtype /Widget /FT /Tx /V (Ada)", catalog="")) == ["Tenant: Ada"]


def test_a_value_replaces_the_blank_that_it_is_typed_over():
    data = annotated("/Subtype /Widget /T (a) /FT /Tx /V (Ada)", content=at(20, 100, "Tenant: ____________"))
    assert blocks(data) == ["Tenant: Ada"]


@pytest.mark.parametrize(
    ("entries", "text"),
    [
        ("", "Tenant: Ada"),
        ("/AP << /N 5 0 R >>", "Tenant: Ada"),
        ("/F 2", "Tenant:"),
        ("/AP << /N 5 0 R >> /OC 6 0 R", "Tenant:"),
    ],
)
def test_a_typed_note_is_read_if_it_shows(entries, text):
    layers = "/OCProperties << /OCGs [6 0 R] /D << /OFF [6 0 R] >> >>"
    more = look("Ada"), "<< /Type /OCG /Name (Off) >>"
    assert blocks(annotated(f"/Subtype /FreeText /Contents (Ada) {entries}", *more, catalog=layers)) == [text]


ARABIC = {"a": "\u0633", "b": "\u0644\u0627", "c": "\u0645", "d": "\u0644", "e": "\u0627", "f": "\ufefc"}
SALAM = "\u0633\u0644\u0627\u0645"
HEBREW = {"a": "\u05d0", "b": "\u05d1", "c": "\u05d2"}


@pytest.mark.parametrize(
    ("glyphs", "letters", "text"),
    [
        ("ceda", ARABIC, SALAM),
        ("cba", ARABIC, SALAM),
        ("cfa", ARABIC, SALAM),
        (".cc 1,250.75 ba", HEBREW, "\u05d0\u05d1 1,250.75 \u05d2\u05d2."),
        ("cccc PO-7 X (cb) aaba", HEBREW, "\u05d0\u05d1\u05d0\u05d0 (\u05d1\u05d2) PO-7 X \u05d2\u05d2\u05d2\u05d2"),
        (
            "They greet you with cc ba for now",
            {"b": "\u05d1", "c": "\u05d2", "a": "\u05d0"},
            "They greet you with \u05d0\u05d1 \u05d2\u05d2 for now",
        ),
        ("Xne \xbd m\xb3", {"X": "\ufb01"}, "fine ½ m³"),
        ("X", {"X": "\U0001f600"}, "\U0001f600"),
        ("-5.4", {"-": "2"}, "\u22125.4"),
    ],
)
def test_glyphs_are_spelled_in_reading_order(glyphs, letters, text):
    assert blocks(with_letters(at(20, 100, glyphs), letters)) == [text]


@pytest.mark.parametrize(
    ("end", "start", "joined"),
    [
        ("PO-", "77812", "PO-77812"),
        ("10-", "15", "10-15"),
        ("Meyer-", "Schmidt", "Meyer-Schmidt"),
        ("re-", "sign", "re-sign"),
        ("pay-", "ment", "payment"),
        ("pre-", "and", "pre- and"),
    ],
)
def test_a_hyphen_goes_only_if_the_document_has_the_word_whole(end, start, joined):
    lines = [f"With each payment please quote {end}", f"{start} to our clerk."]
    assert blocks(pdf(column(20, 30, lines))) == [f"With each payment please quote {joined} to our clerk."]


def test_each_page_ends_in_one_form_feed_and_what_is_not_read_is_reported():
    photo = SEEN + picture("50 0 0 50 100 100")
    curves = SEEN + "100 100 m " + "110 150 150 150 160 100 c " * 30 + "S"
    comment = annotated("/Subtype /Text /Contents (Is this right?)", catalog="")
    document = read_pages(pdf(photo, "", photo, photo, curves))
    assert document == "Seen\n\f\fSeen\n\fSeen\n\fSeen\n\f"
    assert document.unread == ("pictures (pages 1, 3-4)", "pages with no text (page 2)", "drawings (page 5)")
    assert read_pages(comment).unread == ("comments that open on a click (page 1)",)


def test_a_glyph_that_names_no_letter_is_reported():
    document = read_pages(with_letters(at(20, 100, "1X2"), {"X": "\ue000"}))
    assert document == "1\ufffd2\n\f"
    assert document.unread[0].startswith("glyphs that name no letter")


def test_an_equation_is_reported():
    assert read_pages(pdf(at(20, 100, "x + y"), font="/BaseFont /CMMI10")).unread == (
        "the layout of equations (page 1)",
    )


@pytest.mark.parametrize("has_field", [False, True])
@pytest.mark.parametrize(
    ("rotation", "matrix"),
    [(0, "1 0 0 1 50 250"), (90, "0 1 -1 0 50 60"), (180, "-1 0 0 -1 410 60"), (270, "0 -1 1 0 410 250")],
)
def test_a_box_is_measured_on_the_page_as_displayed(rotation, matrix, has_field):
    content, page = f"BT /F 10 Tf {matrix} Tm (1000) Tj ET", f"/Rotate {rotation} /CropBox [10 20 450 290]"
    field = "/Subtype /Widget /T (a) /FT /Tx"
    document = read_pages(annotated(field, content=content, page=page) if has_field else pdf(content, page=page))
    assert document == "1000\n\f"
    assert box_of(document, 0, 4) == pytest.approx((40, 31, 62.2, 42), abs=1.5)


def test_text_that_runs_up_the_margin_is_read_by_itself():
    content = column(40, 90, ["First line here", "Second line here"]) + "BT /F 10 Tf 0 1 -1 0 30 180 Tm (Draft 7) Tj ET"
    assert blocks(pdf(content)) == ["First line here", "Second line here", "Draft 7"]
