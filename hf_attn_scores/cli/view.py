"""The `view` command writes the explorer's page for a text or for saved maps, or serves it live."""

from __future__ import annotations

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from ..analysis.tracing.prompts import refuse_far_too_long, room_after
from ..documents.files import read_document
from ..hf.engine import context_length_of
from ..maps.storage import load
from ..viewer.explorer import Explorer
from ..viewer.items import items_of
from ..viewer.server import PageServer
from ..viewer.tokens import pieces_from_text
from .devices import chosen_device
from .models import load_model
from .output_files import check_writable, write_page
from .unread import report_unread


def run(arguments: Namespace) -> None:
    source = arguments.file
    if arguments.serve and (arguments.html or arguments.heads):
        raise ValueError("Leave out --html and --heads: --serve writes no file, and has every head exactly.")
    if arguments.port and not arguments.serve:
        raise ValueError("--port is for --serve. Add that, or leave it out.")
    target = None if arguments.serve else arguments.html or Path(f"{source.stem}.attention.html")
    check_writable(target, source)
    if source.suffix.lower() == ".safetensors":
        if arguments.dtype:
            raise ValueError("Leave out --dtype: it is for a model, and saved maps keep their own.")
        device = chosen_device(arguments.device)
        explorer = Explorer(items_of(load(source), None, None, None), source.name, device=device)
    else:
        text = read_document(source, arguments.encoding)
        report_unread(source, text.unread)
        explorer = explorer_of_text(*load_model(arguments, must_generate=False), text, source.name)
    if target is not None:
        write_page(target, explorer.to_html(arguments.heads))
        return
    with PageServer(explorer._live_page("server"), explorer._answer, arguments.port or 0) as server:
        print("Open this address. Ctrl-C stops the server.", file=sys.stderr)
        print(server.url, flush=True)
        server.serve_forever()


def explorer_of_text(model: Any, tokenizer: Any, text: str, title: str) -> Explorer:
    """Runs a model, or its encoder, on `text` with the special tokens that its tokenizer usually adds."""
    limit = context_length_of(model)
    limit = min(limit, tokenizer.model_max_length) if limit - tokenizer.model_max_length == 2 else limit  # RoBERTa
    refuse_far_too_long(tokenizer, [text], limit)
    encoded = tokenizer(text, return_offsets_mapping=True, return_special_tokens_mask=True, verbose=False)
    room_after(limit, len(encoded["input_ids"]) - 1)
    reader = model.get_encoder() if model.config.is_encoder_decoder else model
    with torch.no_grad():
        ids = torch.tensor([encoded["input_ids"]], device=model.device)
        attentions = reader(input_ids=ids, output_attentions=True, use_cache=False).attentions
    (item,) = items_of(attentions, encoded["input_ids"], None, None)
    axis = item.keys._replace(tokens=pieces_from_text(text, encoded))
    return Explorer([item._replace(rows=axis, keys=axis)], title, model.name_or_path)
