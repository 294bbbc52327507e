"""Starting vLLM's CPU build. Import this before vLLM."""

import contextlib
import gc
import os

WORKER = "hf_attn_scores.vllm.Worker"
DEFAULTS = {
    "dtype": "float32",
    "worker_extension_cls": WORKER,
    "enforce_eager": True,
    "block_size": 32,
    "max_model_len": 1024,
    "kv_cache_memory_bytes": 256 << 20,
    "gpu_memory_utilization": 0.1,
}
IS_V2 = os.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "1"

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_LOGGING_LEVEL="WARNING",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",  # each process takes a quarter of a minute to import vLLM
)
if IS_V2:  # the runner that a GPU gets is written in Triton, which TRITON_INTERPRET=1 can run
    from triton.backends import backends

    backends["cpu"] = backends["nvidia"]


@contextlib.contextmanager
def engine(model, **options):
    from vllm import LLM

    llm = LLM(model, **{**DEFAULTS, **options})
    try:
        assert llm.llm_engine.vllm_config.use_v2_model_runner == IS_V2
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        gc.collect()
