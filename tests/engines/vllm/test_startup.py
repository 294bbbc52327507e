"""Several processes, and the modes that cannot be captured."""

import pytest
from vllm.config import CUDAGraphMode
from vllm.engine.arg_utils import EngineArgs

from hf_attn_scores.vllm import Worker, generate

from ...support.models import config_of
from ...support.pages import run_code_of
from ..checkpoints import folder, tokens
from . import checks
from .launch import DEFAULTS, engine


# The CPU build runs a pipeline only when it compiles, so that case covers torch.compile too.
@pytest.mark.parametrize("ranks", [{"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2, "enforce_eager": False}])
def test_two_ranks(ranks, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with engine(folder("gpt_oss"), skip_tokenizer_init=True, max_num_batched_tokens=64, max_num_seqs=8, **ranks) as llm:
        checks.assert_gpt_oss_works(llm)
        checks.assert_choices_work(llm, "gpt_oss", [(1, 3), (0, 2), (1, 0), (1, 2)])


def config(model=None, **options):
    options = {**DEFAULTS, "skip_tokenizer_init": True, **options}
    return EngineArgs(model or folder("gemma2"), **options).create_engine_config()


@pytest.mark.parametrize(
    ("before", "after"),
    [("FULL_AND_PIECEWISE", "PIECEWISE"), ("FULL", "NONE"), ("FULL_DECODE_ONLY", "NONE"), ("PIECEWISE", "PIECEWISE")],
)
def test_full_cuda_graphs_are_turned_off(before, after):
    settings = config()
    settings.compilation_config.cudagraph_mode = CUDAGraphMode[before]
    methods = ("load_model", "determine_available_memory", "compile_or_warm_up_model", "execute_model")
    type("Mixed", (Worker,), dict.fromkeys(methods, print))(vllm_config=settings)
    assert settings.compilation_config.cudagraph_mode == CUDAGraphMode[after]


def test_an_fp8_cache_is_refused():
    settings = config()
    settings.cache_config.cache_dtype = "fp8"
    with pytest.raises(ValueError, match="a KV cache in fp8"):
        Worker(vllm_config=settings)


def test_latent_attention_is_refused(tmp_path):
    config_of("deepseek_v3", architectures=["DeepseekV3ForCausalLM"], num_key_value_heads=4).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="latent attention"):
        Worker(vllm_config=config(str(tmp_path)))


def test_a_refusal_stops_the_start():
    drafts = {"method": "ngram", "num_speculative_tokens": 2}
    with (
        pytest.raises(ValueError, match="speculative_config"),
        engine(folder("gemma2"), skip_tokenizer_init=True, speculative_config=drafts),
    ):
        pass


def test_a_missing_worker_is_named():
    with engine(folder("gemma2"), skip_tokenizer_init=True, worker_extension_cls="") as llm:
        with pytest.raises(ValueError, match=r'worker_extension_cls="hf_attn_scores\.vllm\.Worker"'):
            generate(llm, checks.prompts(tokens(5)))
        assert llm.generate(checks.prompts(tokens(5)), checks.GREEDY)[0].finished


def test_the_code_in_the_docs_runs(monkeypatch):
    import vllm

    small = vllm.LLM
    monkeypatch.setattr(
        small, "__init__", lambda self, *a, _init=small.__init__, **k: _init(self, *a, **{**DEFAULTS, **k})
    )
    run_code_of("docs/vllm.md")
