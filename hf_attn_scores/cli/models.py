"""Loads the Transformers model that --model names."""

from __future__ import annotations

import sys
from argparse import Namespace
from typing import Any

import transformers

from ..hf.compat import NAME
from ..terminal import printable
from .devices import chosen_device


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def load_model(arguments: Namespace, must_generate: bool = True) -> tuple[Any, Any]:
    name, device = arguments.model, chosen_device(arguments.device)
    if is_gguf(name):
        raise ValueError("Only `trace` takes a GGUF model. Give a Transformers model's name or folder.")
    print(f"Loading {printable(name)} on {device}", file=sys.stderr)
    transformers.logging.disable_progress_bar()
    dtype = arguments.dtype or ("float32" if device.type == "cpu" else "auto")
    auto = transformers.AutoModel
    if must_generate:
        has_encoder = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
        auto = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(name, attn_implementation=NAME, dtype=dtype)
    return model.to(device), transformers.AutoTokenizer.from_pretrained(name)
