"""The tables of the `heads` command, as people save them."""

import json

import pytest

from hf_attn_scores.cli.tables import read_rows

ROWS = ["Café one, two, one, two.", 'He said "déjà vu".']


@pytest.fixture
def texts(tmp_path):
    def read(name, content, limit=9, column="text"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [row if isinstance(row, str) else row[column] for row in read_rows(tmp_path / name, limit, None, column)]

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_table_as_people_save_it_reads_like_a_clean_one(texts, encoding, newline):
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
        assert texts(name, content.replace("\n", newline).encode(encoding)) == ROWS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("one.tsv", "text\nDogs, on a lead\n"),
        ("one.csv", 'text\n"Dogs, on a lead"\n'),
        ("commas.tsv", "text\tname, first, last\nDogs, on a lead\ta\n"),
        ("semicolons.csv", "text;price, EUR\nDogs, on a lead;2,5\n"),
        ("title.csv", 'Reviews 2026\nid,text\n1,"Dogs, on a lead"\n'),
        ("padded title.csv", 'Reviews,,\n,,\n"id","text",note\n1,"Dogs, on a lead"\n'),
        ("capitals.csv", "ID;Text\n1;Dogs, on a lead\n"),
        ("array.jsonl", '[\n{"text": "Dogs, on a lead"}]'),
        ("[a]*.csv", "id|text\n1|Dogs, on a lead\n"),
        ("page.html", "<p>Dogs, on a lead"),
    ],
)
def test_an_awkward_table_gives_its_rows(texts, name, content):
    assert texts(name, content) == ["Dogs, on a lead"]


@pytest.mark.parametrize("cells", [['"Fine, or so I heard', "Slow", 'A "quiet" film'], ['"Fine', "Slow"], ['"A" film']])
def test_a_quote_in_a_tsv_merges_no_rows(texts, cells):
    assert texts("a.tsv", "\ttext\n" + "".join(f"{n}\t{each}\n" for n, each in enumerate(cells))) == cells


def test_a_spreadsheet_s_tsv_keeps_a_cell_of_two_lines(texts):
    assert texts("a.tsv", 'id\tbody\n1\t"One\nTwo"\n', column="body") == ["One\nTwo"]


@pytest.mark.parametrize(
    ("name", "line"), [("a.csv", "text\n"), ("a.jsonl", '{"text": "text"}\n'), ("a.txt", "text\n\n")]
)
def test_only_the_first_rows_are_read(texts, name, line):
    assert texts(name, line.encode() * 300_000 + b'"\xff,,{', limit=2) == ["text"] * 2


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("a.csv", lambda: "id,kind\n1,text\n2,image\n", "has no column 'text'. It begins 'id,kind'"),
        ("a.csv", lambda: "id,text\n1,a\n2,b,c\n", "has more cells in line 3"),
        ("a.csv", lambda: "text\n" + "x" * 50_000_000, "is over the limit of 16,000,000 characters in one row"),
        ("a.csv", lambda: 'text\n"' + f"{'x' * 9999}\n" * 1700, "is over the limit of 16,000,000 characters"),
        ("a.json", lambda: "[" * 999_999, "is over the limit of .* levels of nesting"),
        ("a.jsonl", lambda: "\n", "has no text"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(texts, name, make, message):
    with pytest.raises(ValueError, match=f"{name} {message}"):
        texts(name, make())


def test_a_guessed_encoding_is_reported(texts, capsys):
    texts("a.csv", f"text\n{ROWS[0]}\n{ROWS[1]}".encode("cp1252"))
    assert capsys.readouterr().err.count("--encoding") == 1
