"""Past a limit a file is refused by name, and below the limits the work is linear."""

import time

import pytest

from hf_attn_scores.documents.files import read_document

from .making import blocks, docx, paragraph, read, zipped

TOO_MUCH = {
    "nested tags": ("a.html", lambda: "<div>" * 500_000, "5,000 levels"),
    "formatting that every paragraph reopens": (
        "a.html",
        lambda: "".join(f"<p><font size={size}>x" for size in range(4000)),
        "1,000,000 tags",
    ),
    "spans": ("a.html", lambda: "<table><tr>" + "<td colspan=1000 rowspan=0>x" * 9 + "<tr>" * 999, "2,000,000 table"),
    "a repeated cell": (
        "a.html",
        lambda: f"<table><tr><th rowspan=0>{'x' * 99999}" + "<tr><td>1" * 999,
        "64,000,000 ch",
    ),
    "nested CSS": ("a.html", lambda: "<style>" + "@layer{" * 9999, "levels of nesting"),
    "unpacked bytes": ("a.docx", lambda: zipped({"word/document.xml": b" " * 64_000_001}), "64,000,000 bytes of unp"),
    "XML tags": ("a.docx", lambda: docx("<a/>" * 5_000_001), "5,000,000 tags"),
    "nested XML": ("a.docx", lambda: docx("<w:sdt>" * 300 + "</w:sdt>" * 300), "256 levels"),
    "a wide cell": (
        "a.docx",
        lambda: docx('<w:tbl><w:tr><w:tc><w:tcPr><w:gridSpan w:val="999999999"/></w:tcPr></w:tc></w:tr></w:tbl>'),
        "2,000,000 table",
    ),
}
REPEATED = {
    "a.html": lambda count: "<ol>" + "<li>alpha beta</li>" * count + "</ol><table>" + "<tr><td>a<td>1" * count,
    "a.docx": lambda count: docx(paragraph("alpha", "beta") * count),
}


@pytest.mark.parametrize(("name", "make", "limit"), TOO_MUCH.values(), ids=TOO_MUCH)
def test_a_refusal_names_the_file_and_the_limit(name, make, limit):
    with pytest.raises(ValueError, match=f"{name} is over the limit of .*{limit}"):
        read(name, make())


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(256_000_001)
    with pytest.raises(ValueError, match=r"a\.txt is over the limit of 256,000,000 bytes"):
        read_document(tmp_path / "a.txt")


def test_old_pages_with_unclosed_tags_are_read():
    assert read("a.html", "<font size=2>A line.<br>" * 1500) == "\n".join(["A line."] * 1500)
    assert len(blocks(read("a.html", "<table>" + "<tr><td><font size=2>a<td><b>1" * 3000))) == 3000


@pytest.mark.parametrize("name", REPEATED)
def test_time_is_linear(name):
    def seconds(count):
        content, start = REPEATED[name](count), time.thread_time()
        read(name, content)
        return time.thread_time() - start

    assert min(seconds(4000) for _ in range(2)) < 40 * seconds(250)
