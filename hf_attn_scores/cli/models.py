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


def sees_pictures(name: str) -> bool:
    if is_gguf(name):
        return False
    return type(transformers.AutoConfig.from_pretrained(name)) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def load_model(arguments: Namespace, must_generate: bool = True, for_pictures: bool = False) -> tuple[Any, Any]:
    """Returns the model and its tokenizer, or its processor if it is loaded with its vision tower."""
    name, device = arguments.model, chosen_device(arguments.device)
    if is_gguf(name):
        raise ValueError("Only `trace` takes a GGUF model. Give a Transformers model's name or folder.")
    print(f"Loading {printable(name)} on {device}", file=sys.stderr)
    transformers.logging.disable_progress_bar()
    dtype = arguments.dtype or ("float32" if device.type == "cpu" else "auto")
    auto, reader = transformers.AutoModel, transformers.AutoTokenizer
    if must_generate:
        config = transformers.AutoConfig.from_pretrained(name)
        auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        is_for_text = config.is_encoder_decoder or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if for_pictures or (not is_for_text and sees_pictures(name)):
            auto, reader = transformers.AutoModelForImageTextToText, transformers.AutoProcessor
    tokenizer = reader.from_pretrained(name)  # first, since a processor may lack a package
    model = auto.from_pretrained(name, attn_implementation=NAME, dtype=dtype)
    return model.to(device), tokenizer
