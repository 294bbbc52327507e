"""What each command of hf-attn-scores does. Its arguments are in hf_attn_scores_cli.py."""

from __future__ import annotations

import itertools
import json
import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import transformers

from . import __version__, backends
from .analysis import views
from .analysis.heads import profile_heads
from .analysis.tracing import trace as trace_answer
from .hf.compat import NAME
from .llama_cpp.engine import load as load_gguf
from .maps.storage import load
from .plots import require_matplotlib
from .spec import Logits
from .terminal import printable
from .text_files import import_datasets, read_rows, read_text

_ACCELERATORS = ("cuda", "mps")  # best first


def _devices_of(kind: str) -> list[torch.device]:
    module = getattr(torch, kind, None)
    if module is None or not hasattr(module, "is_available") or not module.is_available():
        return []
    return [torch.device(kind, index) for index in range(module.device_count())]


def _accelerators() -> list[torch.device]:
    return [device for kind in _ACCELERATORS for device in _devices_of(kind)]


def _device(name: str | None) -> torch.device:
    """The device that --device names, or else the best one here."""
    if name is None:
        return next(iter(_accelerators()), torch.device("cpu"))
    kind, colon, index = name.partition(":")
    try:
        present = _devices_of(torch.device(kind).type)
    except RuntimeError:  # not a kind of device at all
        present = []
    # Compared as text, since torch wraps a large index around.
    if (f"{kind}:{index}" if colon else f"{kind}:0") not in map(str, present):
        choices = ", ".join(map(str, ["cpu", *_accelerators()]))
        raise ValueError(f"--device is {name!r}, and torch sees no such device here. It sees: {choices}.")
    return torch.device(kind if kind == "cpu" else name)


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _load_model(arguments: Namespace, must_generate: bool = True) -> tuple[Any, Any]:
    name, device = arguments.model, _device(arguments.device)
    if _is_gguf(name):
        raise ValueError("Only `trace` takes a GGUF model. Give a Transformers model's name or folder.")
    print(f"Loading {printable(name)} on {device}", file=sys.stderr)
    transformers.logging.disable_progress_bar()
    dtype = arguments.dtype or ("float32" if device.type == "cpu" else "auto")
    auto = transformers.AutoModelForCausalLM if must_generate else transformers.AutoModel
    model = auto.from_pretrained(name, attn_implementation=NAME, dtype=dtype)
    return model.to(device), transformers.AutoTokenizer.from_pretrained(name)


def _check_writable(path: Path | None, source: Path) -> None:
    """Before the model runs, so that its work is not lost."""
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"Cannot write to {path}. Give a file's name in a folder that exists and is writable.")
    if path.exists() and source.exists() and path.samefile(source):
        raise ValueError(f"{path} is the input. Give another name for the output.")


def _write_page(path: Path, html: str) -> None:
    path.write_text(html, encoding="utf-8")
    print(f"Wrote {printable(str(path))}", file=sys.stderr)


def trace(arguments: Namespace) -> None:
    context = read_text(arguments.file)
    _check_writable(arguments.html, arguments.file)
    options = {"answer": arguments.answer, "max_new_tokens": arguments.max_new_tokens, "overview": bool(arguments.html)}
    if _is_gguf(arguments.model):
        if arguments.device or arguments.dtype:
            raise ValueError(
                "Leave out --device and --dtype: llama.cpp places a GGUF model, and its file sets its dtype."
            )
        text = f"{context} {arguments.question} {arguments.answer or ''}"
        model, tokenizer = load_gguf(Path(arguments.model).expanduser(), text, arguments.max_new_tokens), None
    else:
        model, tokenizer = _load_model(arguments)
    result = trace_answer(model, tokenizer, context, arguments.question, progress=True, **options)
    if arguments.json:
        print(json.dumps({"answer": result.answer, "sources": [source._asdict() for source in result.sources]}))
    else:
        in_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        bold, marked, plain = ("\x1b[1m", "\x1b[30;103m", "\x1b[0m") if in_colour else ("", "", "")
        print(f"{bold}{printable(result.answer)}{plain}\n")
        for text, start, _, score in result.sources:
            line = context.count("\n", 0, start) + 1
            print(f"{score:4.0%}  line {line}  {marked}{printable(' '.join(text.split()))}{plain}")
        if not result.sources:
            print("no clear source")
    if arguments.html:
        _write_page(arguments.html, result.to_html())


def view(arguments: Namespace) -> None:
    source, target = arguments.file, arguments.html or Path(f"{arguments.file.stem}.attention.html")
    _check_writable(target, source)
    if source.suffix.lower() == ".safetensors":
        if arguments.dtype:
            raise ValueError("Leave out --dtype: it is for a model, and saved maps keep their own.")
        device = _device(arguments.device)
        page = views.page_of_saved(load(source), source.name, device)
    else:
        text = read_text(source)
        page = views.page_of_text(*_load_model(arguments), text, source.name)
    _write_page(target, page.html())


def heads(arguments: Namespace) -> None:
    path = Path(arguments.dataset)
    _check_writable(arguments.plot, path)
    if arguments.plot:
        require_matplotlib()
    if path.is_file() or path.suffix.lower() in (".txt", ".md", ".jsonl", ".csv", ".tsv", ".parquet"):
        rows = read_rows(path)
    else:
        rows = import_datasets().load_dataset(
            arguments.dataset, arguments.config, split=arguments.split, streaming=True
        )
    rows = list(itertools.islice(rows, arguments.limit))
    profile = profile_heads(*_load_model(arguments, must_generate=False), rows, column=arguments.column)
    finite = [{name: value if value == value else None for name, value in row._asdict().items()} for row in profile]
    print(json.dumps(finite) if arguments.json else profile)
    if arguments.plot:
        profile.plot().savefig(arguments.plot)


def doctor(arguments: Namespace) -> None:
    print(f"hf_attn_scores {__version__}, torch {torch.__version__}, transformers {transformers.__version__}")
    every = backends.BACKENDS | backends.FORWARD_ONLY
    width = max(map(len, every)) + 1
    for device in (torch.device("cpu"), *_accelerators()):
        q = torch.ones(1, 2, 32, 64, dtype=torch.bfloat16, device=device)
        logits = Logits(q, q, 0.125)
        print(f"\nOn {device}:")
        for name, backend in every.items():
            if backend.declines(logits, 64) is None:
                backend.forward(logits, q, None, None, False)  # a failed first-use check shows in the next line
            reason = backend.declines(logits, 64)
            detail = (
                f" ({backend.library.instruction_set}, {torch.get_num_threads()} threads)"
                if name == "cpu" and not reason
                else ""
            )
            print(f"  {name:<{width}}{f'does not run: {reason}' if reason else f'runs{detail}'}")
        print(f"  Models will use {backends.choose_forward(logits, 64, None, is_plain=True).name}.")
    if not _accelerators():
        print("\ntorch sees no GPU, through CUDA or through MPS.")
    print(f"\nCommands will use {_device(None)}, unless --device names another.")
