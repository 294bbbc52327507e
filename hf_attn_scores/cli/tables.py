"""Reads the first rows of a user's table."""

from __future__ import annotations

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from ..documents.decoding import encoding_of, undecodable
from ..documents.files import naming, read_document
from ..documents.kinds import kind_of
from ..documents.limits import ROW_CHARACTERS, TEXT_BYTES
from .unread import report_unread

_TABLES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")
SUFFIXES = (".txt", ".md", *_TABLES, ".parquet", ".pdf", ".docx", ".rtf", ".html", ".htm")
_MOST_TITLE_LINES, _QUOTING_SAMPLE = 50, 1 << 22
_SAMPLE_BYTES = 1 << 18
_NO_DELIMITER = "\x1f"
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"[^"]*(?:""[^"]*)*(?:(" *(?![^\t\n]))|("))?')


def read_rows(path: Path, limit: int, encoding: str | None = None, column: str = "text") -> list[Any]:
    """Returns the first rows of a JSON, JSONL, CSV, TSV or Parquet file, or the first paragraphs of any other."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return list(import_datasets().IterableDataset.from_parquet(str(path), batch_size=limit).take(limit))
    with naming(path), path.open("rb") as file:
        start = _start_of(file)
        is_text = kind_of(start, suffix) == "text"
    if is_text:
        with naming(path):
            rows, notes = _rows_of_text(path, start, limit, encoding, column)
    else:
        document = read_document(path, encoding)
        rows, notes = list(itertools.islice(_paragraphs(io.StringIO(document)), limit)), list(document.unread)
    report_unread(path, notes)
    return rows


def _start_of(file: BinaryIO) -> bytes:
    """The first bytes of a file, ending between two characters, so that they decode as the whole would."""
    start = bytearray(file.read(_SAMPLE_BYTES))
    while start[-1:] >= b"\x80" and len(start) < 2 * _SAMPLE_BYTES and (more := file.read(4)):
        start += more
    return bytes(start)


def _rows_of_text(
    path: Path, start: bytes, limit: int, encoding: str | None, column: str
) -> tuple[list[Any], list[str]]:
    suffix = path.suffix.lower()
    name, notes = (encoding, []) if encoding else encoding_of(start)
    with path.open(encoding=name) as file:
        try:
            if suffix in (".csv", ".tsv"):
                found: Iterator[Any] = _csv_rows(file, column, is_tsv=suffix == ".tsv")
            else:
                found = (
                    _json_rows(file, suffix == ".json" or start.lstrip().startswith(b"["))
                    if suffix in _TABLES
                    else _paragraphs(_lines(file))
                )
            rows = list(itertools.islice(found, limit))
        except UnicodeError as error:
            raise undecodable(error) from None
    if not rows:
        raise ValueError("has no text in it.")
    return rows, notes


def _lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(ROW_CHARACTERS.most + 1):
        ROW_CHARACTERS.check(len(line))
        yield line.removeprefix("\ufeff")


def _paragraphs(lines: Iterable[str]) -> Iterator[str]:
    for is_blank, group in itertools.groupby(lines, lambda line: not line.strip()):
        if not is_blank:
            paragraph = io.StringIO()
            for line in group:
                paragraph.write(line)
                TEXT_BYTES.check(paragraph.tell())
            yield paragraph.getvalue().strip()


def _json_rows(file: TextIO, may_be_one_value: bool) -> Iterator[Any]:
    """Reads an object from each line. A file whose first line is no object may be one array, which is read whole."""
    if may_be_one_value:
        first = file.read(_SAMPLE_BYTES).lstrip("\ufeff \t\n").partition("\n")[0].rstrip()
        file.seek(0)
        if not (first.startswith("{") and (first.endswith("}") or len(first) > _SAMPLE_BYTES // 2)):
            TEXT_BYTES.check(len(text := file.read(TEXT_BYTES.most + 1).removeprefix("\ufeff")))
            rows = _parsed(text, 1) if text.strip() else []
            yield from rows if isinstance(rows, list) else [rows]
            return
    yield from (_parsed(line.rstrip(), number) for number, line in enumerate(_lines(file), 1) if line.strip())


def _parsed(text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"is not JSON at line {first_line + error.lineno - 1}: {error.msg}.") from None


def _csv_rows(file: TextIO, column: str, is_tsv: bool) -> Iterator[dict[str, str]]:
    """Guesses no dialect: the header is the line that names `column`, and the delimiter stands beside that name."""
    is_quoted = not is_tsv or _quotes_cells(file.read(_QUOTING_SAMPLE))
    file.seek(0)
    lines = _lines(file)
    skipped, header, delimiter = _header(lines, column)
    csv.field_size_limit(max(csv.field_size_limit(), ROW_CHARACTERS.most))
    rows = csv.reader(
        itertools.chain([header], lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    try:
        names = [name.strip() for name in next(rows)]
        names = names if column in names else [column if name.lower() == column.lower() else name for name in names]
        for row in rows:
            if any(map(str.strip, row[len(names) :])):
                raise ValueError(
                    f"has more cells in line {skipped + rows.line_num} than in its header. "
                    f"Put a text with {delimiter!r} in quotes."
                )
            if any(map(str.strip, row)):
                yield dict.fromkeys(names, "") | dict(zip(names, map(str.strip, row)))
    except csv.Error as error:
        if "field limit" in str(error):
            raise ROW_CHARACTERS.refusal() from None
        raise ValueError(
            f"has a stray quote by line {skipped + rows.line_num} ({error}). Double a quote that is part of a text."
        ) from None


def _header(lines: Iterator[str], column: str) -> tuple[int, str, str]:
    """Reads up to the header, past any title. Gives the number of lines above it, the header and its delimiter."""
    name = re.compile(rf'(?:^|([,;\t|])) *"?{re.escape(column)}"? *(?:([,;\t|])|$)', re.IGNORECASE)
    above: list[str] = []
    for line in itertools.islice(lines, _MOST_TITLE_LINES):
        if match := name.search(line):
            delimiter = match[1] or match[2] or _NO_DELIMITER
            cells_above, cells = (
                sum(map(bool, each.strip().split(delimiter))) for each in (above[-1] if above else "", line)
            )
            if cells_above < max(cells, 2):  # or else the name is a value, below the true header
                return len(above), line, delimiter
        above.append(line[:1000])
    first = next((line.strip()[:200] for line in above if line.strip()), None)
    raise ValueError(f"has no column {column!r}. It begins {first!r}. Set --column." if first else "has no text in it.")


def _quotes_cells(sample: str) -> bool:
    """Spreadsheets quote the cells of a TSV. In other TSVs a cell may begin with a quote that is part of its text."""
    is_whole_file = len(sample) < _QUOTING_SAMPLE
    return all(cell[1] or not (cell[2] or is_whole_file) for cell in _QUOTED_CELL.finditer(sample))


def import_datasets() -> Any:
    try:
        import datasets
    except ImportError:
        raise ImportError("Parquet files and dataset names need the datasets package: pip install datasets") from None
    return datasets
