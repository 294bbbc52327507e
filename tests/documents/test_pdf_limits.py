"""A PDF that cannot be read, or would cost too much, is refused with its cause."""

import pytest

from hf_attn_scores.documents.document import box_of
from hf_attn_scores.documents.pdf import pages, process, read_pdf

from .pdf_support import at, packed, pdf, stream, with_letters


def test_the_child_process_returns_the_text_with_its_blocks_boxes_and_notes():
    data = pdf(at(20, 30, "Rent: 940"), "")
    document, expected = read_pdf(data), pages.read_pages(data)
    assert (document, vars(document)) == (expected, vars(expected) | {"_pdf": data})
    assert box_of(document, 0, 4) and document.unread


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"%PDF-1.7 and no more", "^could not be read as a PDF: .* with no password.$"),
        (pdf(""), "^has no text in it, so it is probably a scan"),
        (with_letters(at(20, 30, "X"), {"X": "\ue000"}), "^has fonts that name no letters"),
        (pdf(*[""] * (pages.PAGES.most + 1)), "^is over the limit of 2,000 pages"),
        (
            pdf(
                at(0, 30, "ab " * 10_000)
                + at(0, 50, "cd " * 10_000)
                + at(0, 70, "ef " * 10_000)
                + at(0, 90, "gh " * 10_000)
            ),
            "^is over the limit of 100,000 characters on one page",
        ),
    ],
    ids=["damaged", "scan", "no letters", "pages", "dense page"],
)
def test_a_refusal_gives_its_cause(data, cause):
    with pytest.raises(ValueError, match=cause):
        read_pdf(data)


def test_characters_are_counted_over_all_pages(monkeypatch):
    monkeypatch.setattr(pages, "CHARACTERS", pages.CHARACTERS._replace(most=10))
    with pytest.raises(ValueError, match="limit of 10 characters"):
        pages.read_pages(pdf(*[at(20, 30, "Rent: 940")] * 2))


def test_a_small_file_that_unpacks_to_too_much_is_refused(monkeypatch):
    monkeypatch.setattr(process, "MOST_MEMORY", 150 << 20)
    with pytest.raises(ValueError, match=r"^takes more than 150 MiB"):
        read_pdf(pdf(packed(b"0 0 1 1 re f\n" * 3_000_000)))


def test_a_page_that_takes_too_long_is_refused(monkeypatch):
    monkeypatch.setattr(process, "MOST_SECONDS_A_PAGE", 0.5)
    with pytest.raises(ValueError, match=r"^has a page that takes more than 0\.5 seconds"):
        read_pdf(pdf(at(20, 30, "Rent") + "0 0 m 500 1 l 499 300 l f\n" * 100_000))


def test_a_form_that_draws_itself_is_read_once():
    form = stream(f"{at(20, 30, 'Rent')} /X Do", "/Subtype /Form /BBox [0 0 500 300]")
    assert read_pdf(pdf("/X Do", resources="/XObject << /X 4 0 R >>", more=[form])) == "Rent\n\f"


def test_a_damaged_page_is_reported_and_the_others_keep_their_numbers():
    document = pages.read_pages(pdf("", at(20, 30, "Rent")).replace(b"/Kids [4 0 R", b"/Kids [9 0 R"))
    assert (document, document.unread) == ("\fRent\n\f", ("damaged pages (page 1)",))
