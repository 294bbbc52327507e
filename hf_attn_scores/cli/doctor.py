"""The `doctor` command says which backends run on each device, and why the others do not."""

from __future__ import annotations

from argparse import Namespace

import torch
import transformers

from .. import __version__, backends
from ..spec import Logits
from .devices import accelerators, chosen_device


def run(arguments: Namespace) -> None:
    print(f"hf_attn_scores {__version__}, torch {torch.__version__}, transformers {transformers.__version__}")
    every = backends.BACKENDS | backends.FORWARD_ONLY
    width = max(map(len, every)) + 1
    for device in (torch.device("cpu"), *accelerators()):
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
        print(f"  Models will use {backends.choose_forward(logits, 64).name}.")
    if not accelerators():
        print("\ntorch sees no GPU, through CUDA or through MPS.")
    print(f"\nCommands will use {chosen_device(None)}, unless --device names another.")
