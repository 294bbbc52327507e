"""What capture adds to a token's time in llama.cpp and vLLM. `make bench-engines` runs each in its own environment."""

import sys
from collections.abc import Iterator

import torch

import hf_attn_scores as hfa
from tests.engines.checkpoints import gguf, tokens
from tests.support.texts import SMOLLM

from . import timing
from .timing import table, times_over

NEW_TOKENS = 64
SPREAD_HEADS = [(layer, layer % 9) for layer in range(1, 30, 4)]


def llama_cpp_rows() -> Iterator[list[str]]:
    from llama_cpp import Llama

    for flash_attn in (False, True):
        for length in (64, 1024):
            options = {"n_ctx": 2048, "n_threads": torch.get_num_threads(), "flash_attn": flash_attn, "verbose": False}
            plain, captured, sampled = (Llama(gguf(SMOLLM), **options) for _ in range(3))
            sampler = hfa.EntropySampler(sampled)

            def reply(llama: Llama, length: int = length, **options: object) -> None:
                """After the first time, the prompt comes from the cache."""
                for _ in zip(range(NEW_TOKENS), llama.generate(tokens(length), temp=0, **options)):
                    pass

            with hfa.llama_cpp.capture(captured, rows="generated", readout="entropy") as entropies:
                times = times_over(
                    "plain",
                    {
                        "plain": lambda llama=plain: reply(llama),
                        "entropy": lambda llama=captured: (reply(llama), dict(entropies)),
                        "sampler": lambda llama=sampled, sampler=sampler: reply(llama, logits_processor=[sampler]),
                    },
                    seconds=45,
                    rounds=5,
                )
            ratios = (f"{times[name]:.2f}" for name in ("entropy", "sampler"))
            yield ["on" if flash_attn else "off", f"{length:,}", *ratios]


def llama_cpp() -> None:
    header = ("flash attention", "prompt", "entropy of all 270 heads", "`EntropySampler`")
    table("llama_cpp", header, llama_cpp_rows())


def vllm_rows() -> Iterator[list[str]]:
    from tests.engines.vllm.launch import engine

    with engine(SMOLLM, enable_prefix_caching=False, max_model_len=2048, kv_cache_memory_bytes=1 << 30) as llm:
        from vllm import SamplingParams

        params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
        for batch, length in ((1, 64), (1, 1024), (8, 64)):
            inputs = [{"prompt_token_ids": tokens(length, skip=number)} for number in range(batch)], params
            times = times_over(
                "plain",
                {
                    "plain": lambda inputs=inputs: llm.generate(*inputs, use_tqdm=False),
                    "eight": lambda inputs=inputs: hfa.vllm.generate(llm, *inputs, heads=SPREAD_HEADS, use_tqdm=False),
                    "all": lambda inputs=inputs: hfa.vllm.generate(llm, *inputs, readout="entropy", use_tqdm=False),
                },
                seconds=60,
                rounds=5,
                warm_up=batch * length == 64,
            )
            yield [str(batch), f"{length:,}", *(f"{times[name]:.2f}" for name in ("eight", "all"))]


def vllm() -> None:
    header = ("requests", "prompt", "maps of 8 heads in 8 layers", "entropy of all 270 heads")
    table("vllm", header, vllm_rows())


if __name__ == "__main__":
    print(timing.machine())
    {"llama_cpp": llama_cpp, "vllm": vllm}[sys.argv[-1]]()
