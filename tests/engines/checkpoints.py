"""Models on disk for the engines to load, and what eager attention makes of them."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import hf_attn_scores as hfa
from hf_attn_scores.maps.tensor import in_fp32

from ..support.models import small
from ..support.oracle import assert_close
from ..support.texts import SMOLLM, manual

ENGINES = Path(os.environ.get("HF_ATTN_SCORES_TEST_ENGINES") or Path(__file__).parents[2] / ".venv/engines")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_SIZES = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "vocab_size": 49152}
ENDING_PROMPTS = [[100, 200], [300, 400], [500, 600]]
_RANDOM = {
    "gpt_oss": {**_SIZES, "sliding_window": 32, "eos_token_id": 2},
    "gemma2": {**_SIZES, "sliding_window": 32, "query_pre_attn_scalar": 64, "vocab_size": 32000, "eos_token_id": 1},
    "bloom": {"hidden_size": 384, "n_head": 6, "vocab_size": 49152, "eos_token_id": 2},
}


def _made_once(path, make):
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            make(Path(scratch) / path.name)
            (Path(scratch) / path.name).rename(path)
    return str(path)


def folder(name):
    """Of a pretrained model, or of a small random one of the named kind."""
    if name not in _RANDOM:
        return snapshot_download(
            name, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="onnx/*"
        )

    def make(path):
        model = small(name, "eager", **_RANDOM[name])
        if name == "gpt_oss":  # it has three end tokens, as the real one has, and a prompt that leads to each
            replies = model.generate(torch.tensor(ENDING_PROMPTS), max_new_tokens=3, do_sample=False)
            model.generation_config.eos_token_id = replies[:, -1].tolist()
        model.save_pretrained(path)
        if name == "gemma2":  # the converter wants SentencePiece for it
            shutil.copy(hf_hub_download("google/flan-t5-small", "spiece.model"), path / "tokenizer.model")
        else:
            tokenizer().save_pretrained(path)

    return _made_once(ENGINES / "models" / name, make)


def gguf(name):
    def make(path):
        converter = [sys.executable, ENGINES / "converter/convert_hf_to_gguf.py"]
        subprocess.run([*converter, folder(name), "--outtype", "f32", "--outfile", path], check=True)

    return _made_once(ENGINES / "models" / f"{Path(name).name}.gguf", make)


@functools.cache
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM)


def tokens(count, skip=0):
    """Real text, in ids that every model here has."""
    ids = tokenizer()(manual()[: 8 * (count + skip) + 100]).input_ids[skip : skip + count]
    return [each % 32000 for each in ids]


@functools.cache
def eager_model(name):
    auto = AutoModel if name == MINILM else AutoModelForCausalLM
    return auto.from_pretrained(folder(name), attn_implementation="eager", dtype=torch.float32).requires_grad_(False)


def eager(name, ids):
    return eager_model(name).base_model(torch.tensor([list(ids)]), output_attentions=True).attentions


def assert_like_eager(attentions, name, ids, tolerance=1e-4):
    expected = eager(name, ids)
    assert list(attentions) == list(range(len(expected)))
    for ours, theirs in zip(attentions.values(), expected):
        assert isinstance(ours, hfa.AttentionMap) and ours.shape == theirs.shape
        assert_close(in_fp32(ours).dense(), theirs, tolerance)
    print(f"{name}: {max((a - b).abs().max().item() for a, b in zip(attentions.values(), expected)):.1e} from eager")
