"""The `heads` command scores every head of a model over a dataset."""

from __future__ import annotations

import itertools
import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from ..analysis.head_examples import HeadExample
from ..analysis.heads import HeadScores, profile_heads
from ..plots import require_matplotlib
from .models import load_model
from .output_files import check_writable, write_page, write_whole
from .tables import SUFFIXES, import_datasets, read_rows

_EXAMPLES = 5


def run(arguments: Namespace) -> None:
    path = Path(arguments.dataset)
    for target in (arguments.plot, arguments.html):
        check_writable(target, path)
    if arguments.html and arguments.plot and arguments.html.resolve() == arguments.plot.resolve():
        raise ValueError("--html and --plot name the same file. Give each its own.")
    if arguments.examples and not (arguments.html or arguments.json):
        raise ValueError("The table has no room for --examples. Add --html OUT or --json.")
    if arguments.plot:
        require_matplotlib()
    if path.is_file() or path.suffix.lower() in SUFFIXES:
        rows = read_rows(path, arguments.limit, arguments.encoding, arguments.column)
    else:
        datasets = import_datasets()
        rows = datasets.load_dataset(arguments.dataset, arguments.config, split=arguments.split, streaming=True)
    rows = list(itertools.islice(rows, arguments.limit))
    examples = arguments.examples or (_EXAMPLES if arguments.html else 0)
    model, tokenizer = load_model(arguments, must_generate=False)
    profile = profile_heads(model, tokenizer, rows, column=arguments.column, examples=examples)
    print(json.dumps([_as_data(row, bool(arguments.examples)) for row in profile]) if arguments.json else profile)
    if arguments.html:
        write_page(arguments.html, profile.to_html())
    if arguments.plot:
        kind = arguments.plot.suffix.removeprefix(".") or "png"
        write_whole(arguments.plot, lambda draft: profile.plot().savefig(draft, format=kind))


def _as_data(row: HeadScores, with_examples: bool) -> dict[str, Any]:
    def example(own: HeadExample) -> dict[str, Any]:
        return own._asdict() | {"query": own.query._asdict(), "key": own.key._asdict()}

    examples = {"examples": {name: list(map(example, own)) for name, own in row.examples.items()}}
    return {name: x if x == x else None for name, x in row._asdict().items()} | (examples if with_examples else {})
