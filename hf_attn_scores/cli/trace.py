"""The `trace` command answers questions about files, and prints where each statement of an answer came from."""

from __future__ import annotations

import json
import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from ..analysis.tracing import Source, Statement, Trace, trace
from ..analysis.tracing.results import figures_of, one_line, report
from ..llama_cpp.engine import load_gguf
from ..terminal import printable
from .models import is_gguf, load_model
from .output_files import check_writable, write_page
from .text_files import read_text


def run(arguments: Namespace) -> None:
    files, questions, answers = list(dict.fromkeys(arguments.file)), arguments.question, arguments.answer
    if answers and len(answers) != len(questions):
        raise ValueError(f"There are {len(questions)} of -q and {len(answers)} of --answer. Give one for each.")
    names = [file.name for file in files] if len({file.name for file in files}) == len(files) else [*map(str, files)]
    texts = {name: read_text(file, arguments.encoding) for name, file in zip(names, files)}
    pages = _page_paths(arguments.html, len(questions))
    for page in pages:
        check_writable(page, *files)
    model, tokenizer = _load(arguments, [*texts.values(), arguments.system or "", *questions, *(answers or ())])
    options = {name: getattr(arguments, name) for name in ("system", "verify", "answer", "max_new_tokens")}
    context = texts if len(texts) > 1 else texts[names[0]]
    results = trace(model, tokenizer, context, list(questions), overview=bool(pages), progress=True, **options)
    for number, result in enumerate(results):
        if arguments.json:
            print(json.dumps(_as_json(result, len(results) > 1)))
        else:
            if len(results) > 1:
                print("\n" * (number > 0) + f"> {printable(one_line(result.question))}")
            _print(result, texts)
    for page, result in zip(pages, results):
        write_page(page, result.to_html())


def _page_paths(path: Path | None, count: int) -> list[Path]:
    if path is None or count == 1:
        return [] if path is None else [path]
    return [path.with_stem(f"{path.stem}-{number}") for number in range(1, count + 1)]


def _load(arguments: Namespace, texts: list[str]) -> tuple[Any, Any]:
    if not is_gguf(arguments.model):
        return load_model(arguments)
    if arguments.device or arguments.dtype:
        raise ValueError("Leave out --device and --dtype: llama.cpp places a GGUF model, and its file sets its dtype.")
    return load_gguf(Path(arguments.model).expanduser(), " ".join(texts), arguments.max_new_tokens), None


def _as_json(result: Trace, has_others: bool) -> dict[str, Any]:
    def sources(listed: Any) -> list[dict[str, Any]]:
        return [source._asdict() | vars(source) for source in listed]

    def statement(own: Statement) -> dict[str, Any]:
        payload = {name: getattr(own, name) for name in ("text", "start", "end", "path")}
        verified = {"effect": own.effect, "mattered": own.mattered, "stand_ins": sources(own.stand_ins)}
        return payload | {"sources": sources(own.sources)} | ({} if own.effect is None else verified)

    asked, statements = {"question": result.question} if has_others else {}, list(map(statement, result.statements))
    return asked | {"answer": result.answer, "sources": sources(result.sources), "statements": statements}


def _print(result: Trace, texts: dict[str, str]) -> None:
    in_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    bold, marked, plain = ("\x1b[1m", "\x1b[30;103m", "\x1b[0m") if in_colour else ("", "", "")

    def line_for(source: Source) -> str:
        text = texts[str(source.document or next(iter(texts)))]
        line = text.count("\n", 0, source.start) + 1
        where = f"{source.document or ''} {f'page {source.page}' if source.page else f'line {line}'}".strip()
        return f"{figures_of(source)}  {printable(where)}  {marked}{printable(one_line(source.text))}{plain}"

    print("\n".join(report(result, line_for, lambda text: f"{bold}{text}{plain}")))
