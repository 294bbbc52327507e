"""What gradients with respect to maps cost, and what edits do."""

import contextlib

import torch
from transformers import AutoModel, LlamaConfig

import hf_attn_scores as hfa
from hf_attn_scores.attention.autograd import attend
from hf_attn_scores.spec import Edits, Logits, Mask
from tests.support.memory import in_a_fresh_process, peak

from .model import GIB, load, text
from .timing import Contestant, table, times_over


def attributing(implementation: str, with_maps: bool) -> Contestant:
    model, ids = load(implementation), text(4096)

    def run() -> object:
        embeddings = model.get_input_embeddings()(ids).requires_grad_()
        output = model(inputs_embeds=embeddings, logits_to_keep=1, use_cache=False, output_attentions=with_maps)
        for attention in output.attentions or ():
            attention.retain_grad()
        output.logits.max().backward()
        return [(attention * attention.grad)[0, :, -1] for attention in output.attentions or ()]

    return run


def _peak_of_attributing(implementation: str, with_maps: bool) -> float:
    attributing(implementation, with_maps)()
    return peak() / GIB


def map_gradients() -> None:
    ways = {"maps": ("flash_scores", True), "flash_scores": ("flash_scores", False), "SDPA": ("sdpa", False)}
    times = times_over("maps", {name: attributing(*way) for name, way in ways.items()}, 30, 3, False)
    peaks = {name: in_a_fresh_process(_peak_of_attributing, *way) for name, way in ways.items()}
    rows = ([name, f"{1 / times[name]:.2f}", f"{peaks['maps'] - peaks[name]:+.2f} GiB"] for name in list(ways)[1:])
    table("map_gradients", ("against the passes alone under", "time / theirs", "peak memory - theirs"), rows)


def _kernel(edits: Edits | None, with_backward: bool) -> Contestant:
    q, k, v = (torch.randn(1, heads, 8192, 64, requires_grad=with_backward) for heads in (9, 3, 3))
    logits = Logits(q, k, 0.125, mask=Mask.banded(8192, 8192, True, None, q.device), edits=edits)
    if not with_backward:
        return lambda: attend(logits, v, None, 0.0, None)
    return lambda: attend(logits, v, None, 0.0, None)[0].sum().backward()


@torch.no_grad()
def _peak_of_a_long_pass(is_edited: bool) -> int:
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = AutoModel.from_config(LlamaConfig(vocab_size=64, **sizes), attn_implementation="flash_scores")
    with (
        hfa.edit(model, keys=slice(1000, 60000), queries=slice(70000, None)) if is_edited else contextlib.nullcontext()
    ):
        model(torch.randint(64, (1, 131072)), output_attentions=True)
    return peak()


def edits() -> None:
    rows, keys = torch.ones(1, 1, 8192, 1, dtype=torch.bool), torch.randn(1, 1, 1, 8192)
    hidden = torch.zeros_like(keys).index_fill(3, torch.arange(1000, 2000), -torch.inf)
    cases = {
        "Hiding 1,000 keys": (Edits(rows, hidden), False),
        "A bias on every key": (Edits(rows, keys), False),
        "Learning that bias, forward and backward": (Edits(rows, keys.clone().requires_grad_()), True),
    }
    results = []
    for case, (edit, with_backward) in cases.items():
        times = times_over("plain", {"plain": _kernel(None, with_backward), case: _kernel(edit, with_backward)}, 8)
        results.append([f"{case}: time", f"{times[case]:.2f}"])
    plain, edited = (in_a_fresh_process(_peak_of_a_long_pass, is_edited) for is_edited in (False, True))
    results.append(["The model at 131,072 tokens, with attentions: peak memory", f"{edited / plain:.2f}"])
    table("edits", ("case", "over that with no edit"), results)
