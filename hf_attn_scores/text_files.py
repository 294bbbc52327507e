"""Reading text as people save it."""

from __future__ import annotations

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) > len(data) // 8 and min(even, odd) <= max(even, odd) // 10:  # UTF-16 with no mark
        return "utf-16-le" if odd > even else "utf-16-be"
    try:
        data.decode("utf-8")
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig"


def read_text(path: Path) -> str:
    """With no byte-order mark, and \\n at the end of each line."""
    data = path.read_bytes()
    try:
        text = data.decode(_encoding_of(data))
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text or data.startswith(b"%PDF"):
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Convert it to one of those first.")
    if not text.strip():
        raise ValueError(f"{path} has no text in it.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_rows(path: Path) -> Iterable[Any]:
    """The rows of a JSONL, CSV or Parquet file, or the paragraphs of any other."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return import_datasets().Dataset.from_parquet(str(path))
    text = read_text(path)
    if suffix in (".jsonl", ".ndjson"):
        return [_json_row(path, number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if suffix in (".csv", ".tsv"):
        return _csv_rows(text.strip())
    return [paragraph.strip() for paragraph in re.split(r"\n\s*\n", text)]


def _json_row(path: Path, number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"Line {number} of {path} is not JSON: {error.msg}.") from None


def _csv_rows(text: str) -> list[dict[str, str]]:
    if stated := re.match(r"sep=(.)\n", text):  # Excel's own first line
        text = text[stated.end() :]
    delimiter = stated[1] if stated else max(",;\t", key=text.partition("\n")[0].count)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    header, *rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    names = [name.strip() for name in header]
    for number, row in enumerate(rows, 2):
        if any(row[len(names) :]):
            raise ValueError(f"Row {number} has more cells than the header. Put a text with {delimiter!r} in quotes.")
    return [dict.fromkeys(names, "") | dict(zip(names, map(str.strip, row))) for row in rows]


def import_datasets() -> Any:
    try:
        import datasets
    except ImportError:
        raise ImportError("Parquet files and dataset names need the datasets package: pip install datasets") from None
    return datasets
