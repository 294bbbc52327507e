"""The `heads` command scores every head of a model over a dataset."""

from __future__ import annotations

import itertools
import json
from argparse import Namespace
from pathlib import Path

from ..analysis.heads import profile_heads
from ..plots import require_matplotlib
from .models import load_model
from .output_files import check_writable, write_whole
from .tables import SUFFIXES, import_datasets, read_rows


def run(arguments: Namespace) -> None:
    path = Path(arguments.dataset)
    check_writable(arguments.plot, path)
    if arguments.plot:
        require_matplotlib()
    if path.is_file() or path.suffix.lower() in SUFFIXES:
        rows = read_rows(path, arguments.limit, arguments.encoding, arguments.column)
    else:
        datasets = import_datasets()
        rows = datasets.load_dataset(arguments.dataset, arguments.config, split=arguments.split, streaming=True)
    rows = list(itertools.islice(rows, arguments.limit))
    profile = profile_heads(*load_model(arguments, must_generate=False), rows, column=arguments.column)
    finite = [{name: value if value == value else None for name, value in row._asdict().items()} for row in profile]
    print(json.dumps(finite) if arguments.json else profile)
    if arguments.plot:
        kind = arguments.plot.suffix.removeprefix(".") or "png"
        write_whole(arguments.plot, lambda draft: profile.plot().savefig(draft, format=kind))
