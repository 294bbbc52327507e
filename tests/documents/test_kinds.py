"""A file is read by what it is, or refused with the true cause."""

import subprocess
import sys

import pytest

from .making import docx, paragraph, read, zipped


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("saved", "<!-- saved -->\n<!DOCTYPE html><p>Open"),
        ("page.php", "<div><p>Open</div>"),
        ("export.xls", "<html><body>Open".encode("utf-16")),
        ("download", docx(paragraph("Open"))),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_content_tells_the_kind(name, content):
    assert read(name, content) == "Open"


@pytest.mark.parametrize("text", ["<p align=center>Logo</p>\n\n# Title", "BMW sales rose.", "Use <html> tags."])
def test_text_that_resembles_another_kind_stays_text(text):
    assert read("notes.md", text) == text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.docx", b"", "is empty"),
        ("a.txt", b"\xef\xbb\xbf \n", "has no text"),
        ("a.html", b"<img src=a.png>", "has no text in it. Not read: 1 picture"),
        ("a.doc", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "old Office file.*Save it as .docx"),
        ("a.xlsx", zipped({"xl/workbook.xml": ""}), "Excel workbook.*CSV"),
        ("a.odt", zipped({"META-INF/manifest.xml": ""}), "OpenDocument.*Save it as .docx"),
        ("a.zip", zipped({"a.txt": "Open"}), "zip file.*Unpack"),
        ("a.pdf", b"\xff\xd8\xff\xe0", "picture.*OCR"),
        ("a.bin", bytes(range(256)) * 8, "is not text"),
        ("a.docx", zipped({"word/document.xml": "<w:document"}), "could not be read as a Word file.*document.xml"),
        ("a.docx", docx(paragraph("Open"))[:-30], "could not be read as a Word file"),
        ("letter.doc", rb"{\rtf1\ansi Open\par}", "RTF file.*Save it as .docx"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_a_refusal_is_one_line_with_the_name_and_the_cause(name, content, cause):
    with pytest.raises(ValueError, match=rf"^\S*{name} .*{cause}.*$"):
        read(name, content)


def test_text_needs_no_extra_and_a_page_says_what_to_install(tmp_path):
    (tmp_path / "a.txt").write_text("Open"), (tmp_path / "a.html").write_text("Open")
    script = f"""
import sys, types
sys.modules.update(dict.fromkeys(["lxml", "selectolax", "tinycss2", "pypdfium2"]))
package = sys.modules["hf_attn_scores"] = types.ModuleType("hf_attn_scores")  # spares the import of torch
package.__path__ = {list(sys.modules["hf_attn_scores"].__path__)!r}
from hf_attn_scores.documents.files import read_document
print(read_document("a.txt"))
read_document("a.html")
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "Open\n" and 'pip install "hf-attn-scores[documents]"' in result.stderr
