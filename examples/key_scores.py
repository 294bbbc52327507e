"""Score each cached key as H2O (Zhang et al., 2023) and SnapKV (Li et al., 2024) do, to choose which to keep."""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

import hf_attn_scores as hfa

NAME, WINDOW, KEPT = "HuggingFaceTB/SmolLM2-135M-Instruct", 32, 0.2

model = AutoModel.from_pretrained(NAME, attn_implementation="flash_scores", dtype=torch.float32)
inputs = AutoTokenizer.from_pretrained(NAME)(topics["exceptions"], return_tensors="pt")


def key_scores(a: torch.Tensor) -> dict[str, torch.Tensor]:
    return {
        "H2O": a[..., :-WINDOW].sum(-2),  # all the attention that a key has received
        "SnapKV": F.max_pool1d(a[..., -WINDOW:, :-WINDOW].mean(-2), 7, stride=1, padding=3),  # that of the last queries
        "last row": a[:, :, -1],
    }


with hfa.record(model, key_scores) as results, torch.no_grad():
    model(**inputs)

for method in ("H2O", "SnapKV"):
    covered = []
    for (scores,) in results.values():
        kept = scores[method].topk(int(KEPT * scores[method].shape[-1])).indices
        covered.append(scores["last row"].gather(-1, kept).sum(-1) + scores["last row"][..., -WINDOW:].sum(-1))
    print(
        f"{method}: {KEPT:.0%} of the keys and the last {WINDOW} hold {torch.stack(covered).mean():.0%} of the last row"
    )
