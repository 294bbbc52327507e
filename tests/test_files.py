"""Users' documents and tables, as people save them."""

import json
import zipfile

import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from PIL import Image

from hf_attn_scores.cli.tables import read_rows
from hf_attn_scores.cli.text_files import read_text
from hf_attn_scores.documents.passages import sentence_spans

ROWS = ["Café one, two, one, two.", 'He said "déjà vu".']


def sources_in(path):
    text = read_text(path)
    return [" ".join(text[start:end].split()) for start, end in sentence_spans(text)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, encoding, newline):
    objects = [{"text": row} for row in ROWS]
    files = {
        "a.txt": f"\n{ROWS[0]}\n \n\n{ROWS[1]}\n\n",
        "a.jsonl": "\n\n".join(json.dumps(each, ensure_ascii=False) for each in objects) + "\n\n",
        "lines.json": "\n".join(json.dumps(each, ensure_ascii=False) for each in objects),
        "a.json": json.dumps(objects, ensure_ascii=False, indent=1),
        "flat.json": json.dumps(objects, ensure_ascii=False),
        "a.csv": '\nsep=;\nid; text\n1;Café one, two, one, two.\n\n2;"He said ""déjà vu""."\n;\n',
        "a.tsv": 'id\ttext\n1\tCafé one, two, one, two.\n2\t"He said ""déjà vu""."\n',
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content.replace("\n", newline).encode(encoding))
        assert read_text(tmp_path / name) == content
        assert [row if isinstance(row, str) else row["text"] for row in read_rows(tmp_path / name, 9)] == ROWS


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Музей открыт каждый день, кроме вторника. Билеты продаются у главного входа.", "cp1251"),  # noqa: RUF001
        ("博物馆每天上午九点开门。门票在正门旁边的窗口出售。儿童可以免费参观。", "gbk"),
        ("博物館は毎朝九時に開きます。切符は正面の入口で買えます。", "shift_jis"),
    ],
)
def test_a_legacy_encoding_is_detected_and_can_be_overruled(tmp_path, capsys, text, encoding):
    (file := tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert read_text(file) == text and read_text(file, "cp437") == text.encode(encoding).decode("cp437")
    assert capsys.readouterr().err.count("--encoding") == 1


def test_a_quote_in_a_tsv_merges_no_rows(tmp_path):
    texts = ['"Fine, or so I heard', "Slow", 'A "quiet" film']
    (file := tmp_path / "a.tsv").write_text("\ttext\n" + "".join(f"{n}\t{each}\n" for n, each in enumerate(texts)))
    assert [row["text"] for row in read_rows(file, 9)] == texts


@pytest.mark.parametrize(("name", "line"), [("a.csv", "text\n"), ("a.jsonl", '{"text": "text"}\n')])
def test_only_the_first_rows_are_read(tmp_path, name, line):
    (tmp_path / name).write_bytes(line.encode() * 300_000 + b'"\xff,,{')
    assert read_rows(tmp_path / name, 2) == [{"text": "text"}] * 2


def test_a_web_page_on_one_line(tmp_path):
    body = (
        "<h1>Boats</h1><p>The <a href='x'>ferry</a> leaves at 9 &amp; 5</p><p>it_is * free</p><ul><li>One<li>Two</ul>"
    )
    table = "<table><tr><td>Boat</td><td>Berth</td></tr><tr><td>Anne</td><td>4</td></tr></table>"
    (file := tmp_path / "a.html").write_text(f"<style>p {{}}</style><script>run()</script><body>{body}{table}")
    expected = ["# Boats", "The ferry leaves at 9 & 5", "it_is * free", "- One", "- Two", "| Boat | Berth |"]
    assert sources_in(file) == [*expected, "| --- | --- |", "| Anne | 4 |"]


def test_a_word_file(tmp_path):
    def paragraph(text):
        return f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>"

    row = "".join(f"<w:tc>{paragraph(each)}</w:tc>" for each in ("Anne", 4))
    body = f"{paragraph('Boats')}{paragraph('One &lt;b&gt;. Two.')}<w:tbl><w:tr>{row}</w:tr></w:tbl>"
    namespace = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    with zipfile.ZipFile(tmp_path / "a.docx", "w") as archive:
        archive.writestr("word/document.xml", f'<w:document xmlns:w="{namespace}"><w:body>{body}</w:body></w:document>')
    assert sources_in(tmp_path / "a.docx")[:4] == ["Boats", "One <b>.", "Two.", "| Anne | 4 |"]


def test_a_pdf_has_its_pages_and_a_scan_says_that_it_has_no_text(tmp_path):
    prose = "The ferry to the island leaves from the harbour of\nSaint Anne at nine."
    with PdfPages(tmp_path / "a.pdf") as pages:
        for text in (prose, "", "Boat: Anne\nBerth: 4"):
            figure = Figure()
            figure.text(0.1, 0.5, text)
            pages.savefig(figure)
    assert sources_in(tmp_path / "a.pdf") == [prose.replace("\n", " "), "Boat: Anne", "Berth: 4"]
    assert read_text(tmp_path / "a.pdf").partition("Boat")[0].count("\f") == 2
    Image.new("RGB", (9, 9)).save(tmp_path / "scan.pdf")
    with pytest.raises(ValueError, match=r"has no text.*OCR"):
        read_text(tmp_path / "scan.pdf")
