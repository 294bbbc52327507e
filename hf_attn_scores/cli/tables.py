"""Reads the first rows of a user's table."""

from __future__ import annotations

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .text_files import SAMPLE_BYTES, encoding_of, read_text, undecodable

SUFFIXES = (".txt", ".md", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")


def read_rows(path: Path, limit: int, encoding: str | None = None) -> list[Any]:
    """Returns the first rows of a JSON, JSONL, CSV, TSV or Parquet file, or the first paragraphs of any other."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return list(import_datasets().IterableDataset.from_parquet(str(path), batch_size=limit).take(limit))
    if suffix not in (".json", ".jsonl", ".ndjson", ".csv", ".tsv"):
        paragraphs = re.split(r"\n\s*\n", read_text(path, encoding).strip(), maxsplit=limit)
        return [each.strip() for each in paragraphs[:limit]]

    def first(read: Any, *options: Any) -> list[Any]:
        with path.open(encoding=encoding) as file:
            lines = itertools.chain([file.readline().removeprefix("\ufeff")], file)
            return list(itertools.islice(read(lines, *options), limit))

    with path.open("rb") as file:
        encoding = encoding or encoding_of(path, file.read(SAMPLE_BYTES))
    try:
        if suffix not in (".csv", ".tsv"):
            return first(_json_rows, path)
        try:
            return first(_csv_rows, csv.QUOTE_MINIMAL)
        except csv.Error as error:
            if suffix != ".tsv":
                raise ValueError(
                    f"{path} has a stray quote ({error}). Double a quote that is part of a text."
                ) from None
            return first(_csv_rows, csv.QUOTE_NONE)  # only spreadsheets quote the cells of a TSV
    except UnicodeError as error:
        raise undecodable(path, error) from None


def _json_rows(lines: Iterable[str], path: Path) -> Iterator[Any]:
    """Reads an object from each line. A .json file whose first line is no object is one array, and is read whole."""
    for number, line in enumerate(lines, 1):
        is_whole = path.suffix.lower() == ".json" and not re.fullmatch(r"\s*(\{.*\}\s*)?", line)
        try:
            row = json.loads(line + "".join(lines) if is_whole else line) if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(
                f"Line {number + is_whole * (error.lineno - 1)} of {path} is not JSON: {error.msg}."
            ) from None
        yield from row if isinstance(row, list) and (is_whole or not row) else [row]


def _csv_rows(lines: Iterable[str], quoting: Any) -> Iterator[dict[str, str]]:
    lines = itertools.dropwhile(str.isspace, lines)
    first = next(lines, "")
    stated = re.fullmatch(r"sep=(.)\s*", first)  # Excel's own first line
    delimiter = stated[1] if stated else max(",;\t", key=first.count)
    csv.field_size_limit(2**31 - 1)
    lines = lines if stated else itertools.chain([first], lines)
    rows = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    names = [name.strip() for name in next(rows, [])]
    for number, row in enumerate(rows, 2):
        if any(row[len(names) :]):
            raise ValueError(f"Row {number} has more cells than the header. Put a text with {delimiter!r} in quotes.")
        if any(row):
            yield dict.fromkeys(names, "") | dict(zip(names, map(str.strip, row)))


def import_datasets() -> Any:
    try:
        import datasets
    except ImportError:
        raise ImportError("Parquet files and dataset names need the datasets package: pip install datasets") from None
    return datasets
