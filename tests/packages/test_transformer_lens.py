import os
import subprocess
import sys

import pytest
import torch
from transformer_lens.model_bridge import TransformerBridge

import hf_attn_scores as hfa

from ..support.oracle import assert_close
from ..support.texts import SMOLLM

SCRIPT = f"""
import sys, torch
from transformer_lens.model_bridge import TransformerBridge

def silence_a_head(pattern, hook):
    pattern[:, 2] = 0
    return pattern

model = TransformerBridge.boot_transformers({SMOLLM!r}, device="cpu", dtype=torch.float32)
tokens = model.to_tokens("When Mary and John went to the store, John gave a drink to")
logits, cache = model.run_with_cache(tokens)
patterns = [cache[f"blocks.{{n}}.attn.hook_pattern"] for n in (0, 12)]
changed = model.run_with_hooks(tokens, fwd_hooks=[("blocks.12.attn.hook_pattern", silence_a_head)])
print(type(patterns[1]).__name__)
torch.save([torch.tensor(each.tolist()) for each in (logits, changed, *patterns)], sys.argv[1])
"""


def test_under_run_a_llama_has_lazy_patterns_and_its_hooks_work(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    results = {}
    for kind, command in {"Tensor": [], "AttentionMap": ["-m", "hf_attn_scores_cli", "run"]}.items():
        setup = {**os.environ, "PYTHONPATH": str(hfa.__path__[0] + "/..")}
        done = subprocess.run(
            [sys.executable, *command, script, tmp_path / kind], capture_output=True, text=True, env=setup
        )
        assert done.stdout.split()[-1:] == [kind], done.stderr
        results[kind] = torch.load(tmp_path / kind)
    assert not torch.allclose(*results["Tensor"][:2], atol=1e-2)
    for ours, theirs in zip(*results.values()):
        assert_close(ours, theirs, 1e-4 * max(1, theirs.abs().max().item()))


@pytest.mark.parametrize("is_compatible", [False, True])
def test_an_enabled_gpt_2_is_as_it_was(is_compatible):
    model = TransformerBridge.boot_transformers("distilbert/distilgpt2", device="cpu")
    if is_compatible:
        model.enable_compatibility_mode(disable_warnings=True)
    tokens, name = (
        model.to_tokens("When Mary and John went to the store, John gave a drink to"),
        "blocks.3.attn.hook_pattern",
    )

    def run():
        logits, cache = model.run_with_cache(tokens)
        return (
            logits,
            cache[name],
            *torch.autograd.grad(logits[0, -1].logsumexp(0), list(model.blocks[0].parameters())[:2]),
        )

    expected = run()
    with hfa.record(model, hfa.entropy) as entropies:
        found = run()
    assert isinstance(found[1], hfa.AttentionMap)
    assert_close(entropies[3][0], hfa.entropy(expected[1]), 1e-4)
    for ours, theirs in zip(found, expected):
        assert_close(ours + 0, theirs, 1e-4 * max(1, theirs.abs().max().item()))
