"""The `trace` command answers questions about files, and prints where each statement of an answer came from."""

from __future__ import annotations

import functools
import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..analysis.tracing import Source, Trace, trace
from ..analysis.tracing.reports import content_of, figures_of, one_line, report
from ..documents.images.pages import Pages, read_text_or_images
from ..llama_cpp.engine import load_gguf
from ..terminal import printable
from .models import is_gguf, load_model, sees_pictures
from .output_files import check_writable, write_page


def run(arguments: Namespace) -> None:
    files, questions, answers = list(dict.fromkeys(arguments.file)), arguments.question, arguments.answer
    if answers and len(answers) != len(questions):
        raise ValueError(f"There are {len(questions)} of -q and {len(answers)} of --answer. Give one for each.")
    names = [file.name for file in files] if len({file.name for file in files}) == len(files) else [*map(str, files)]
    texts = dict(zip(names, _read(files, arguments)))
    has_pictures = any(isinstance(each, Pages) for each in texts.values())
    arguments.model = arguments.vision_model if has_pictures else arguments.model
    pages = _page_paths(arguments.html, len(questions), files)
    model, tokenizer = _load(
        arguments, [*texts.values(), arguments.system or "", *questions, *(answers or ())], has_pictures
    )
    options = {name: getattr(arguments, name) for name in ("system", "verify", "answer", "max_new_tokens")}
    context = texts if len(texts) > 1 else texts[names[0]]
    results = trace(model, tokenizer, context, list(questions), overview=bool(pages), progress=True, **options)
    for number, result in enumerate(results):
        if arguments.json:
            print(json.dumps(result.to_dict()))
        else:
            if len(results) > 1:
                print("\n" * (number > 0) + f"> {printable(one_line(result.question))}")
            _print(result, texts)
    for page, result in zip(pages, results):
        write_page(page, result.to_html())


def _read(files: list[Path], arguments: Namespace) -> Iterator[Any]:
    """Each file's text, or its pictures. The model's config is read only where it matters."""
    is_blind = functools.cache(lambda: not sees_pictures(arguments.vision_model))
    for file in files:
        content = read_text_or_images(file, arguments.encoding, is_blind)
        if isinstance(content, Pages) and is_blind():
            raise ValueError(
                f"{file} is a picture or a scan, and {arguments.model} is given only text. Leave out --model, name a "
                "Transformers vision-language model, or run OCR on the file first."
            )
        yield content


def _page_paths(target: str | None, count: int, files: list[Path]) -> list[Path]:
    """Names a page for each question, and checks that it can be written. A folder gets them inside it."""
    if target is None:
        return []
    path = Path(target)
    if path.is_dir() or target.endswith(("/", os.sep)):
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OSError(f"Cannot make the folder {path}: {error.strerror}. Give another --html.") from None
        path /= "trace.html"
    pages = [path] if count == 1 else [path.with_stem(f"{path.stem}-{number}") for number in range(1, count + 1)]
    for page in pages:
        check_writable(page, *files)
    return pages


def _load(arguments: Namespace, texts: list[Any], has_pictures: bool) -> tuple[Any, Any]:
    if not is_gguf(arguments.model):
        return load_model(arguments, for_pictures=has_pictures)
    if arguments.device or arguments.dtype:
        raise ValueError("Leave out --device and --dtype: llama.cpp places a GGUF model, and its file sets its dtype.")
    return load_gguf(Path(arguments.model).expanduser(), " ".join(texts), arguments.max_new_tokens), None


def _print(result: Trace, texts: Mapping[str, Any]) -> None:
    in_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    bold, marked, plain = ("\x1b[1m", "\x1b[30;103m", "\x1b[0m") if in_colour else ("", "", "")

    def line_for(source: Source) -> str:
        text = texts[str(source.document or next(iter(texts)))]
        line = "line {}".format(text.count("\n", 0, source.start) + 1) if source.text else ""
        place = f"page {source.page}" if source.page else source.place or line
        where, content = f"{source.document or ''} {place}".strip(), f"{marked}{printable(content_of(source))}{plain}"
        return "  ".join(filter(None, [figures_of(source), printable(where), content]))

    print("\n".join(report(result, line_for, lambda text: f"{bold}{text}{plain}")))
