"""What a decoding step costs the host when a GPU does the work, with no GPU: it needs Triton and a C compiler.

The model is so small that its arithmetic takes next to no time. Its CPU tensors pass for CUDA's, so our kernels go
through Triton's launcher to the rehearsal's recording driver.
"""

import contextlib
import copy
from collections.abc import Iterator
from types import SimpleNamespace
from unittest import mock

import torch
from transformers import DynamicCache

from tests.rehearsal.driver import recording
from tests.support.models import small

from .timing import Contestant, table, times_over

_STEPS = 32


def posing_as_cuda() -> contextlib.ExitStack:
    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(query=lambda: True))
    stack = contextlib.ExitStack()
    stack.enter_context(recording())
    stack.enter_context(mock.patch.multiple(torch.Tensor, is_cuda=True, is_cpu=False))
    stack.enter_context(
        mock.patch.multiple(
            torch.cuda,
            get_device_capability=lambda device: (9, 0),
            is_current_stream_capturing=lambda: False,
            current_stream=lambda device: stream,
        )
    )
    stack.enter_context(mock.patch.object(torch.accelerator, "current_stream", lambda index: 0))
    return stack


def decoding(implementation: str, layers: int, with_maps: bool) -> Contestant:
    model = small("llama", implementation, num_hidden_layers=layers, head_dim=16).model
    prompt = DynamicCache(config=model.config)
    model(torch.ones(1, 16, dtype=torch.long), past_key_values=prompt)
    token = torch.ones(1, 1, dtype=torch.long)

    def steps() -> Iterator[None]:
        while True:
            cache, kept = copy.deepcopy(prompt), []
            for _ in range(_STEPS):
                kept.append(model(token, past_key_values=cache, output_attentions=with_maps))
                yield

    return steps().__next__


def row(layers: int) -> list[str]:
    runs = {"SDPA": decoding("sdpa", layers, False)}
    runs |= {name: decoding("flash_scores", layers, name == "maps") for name in ("no maps", "maps")}
    ratios = times_over("SDPA", runs, seconds=8)
    return [str(layers), f"{ratios['no maps']:.2f}", f"{ratios['maps']:.2f}"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    with torch.no_grad(), posing_as_cuda():
        table("host time", ("layers", "a step's time / SDPA's", "with every layer's maps"), map(row, (16, 32)))
