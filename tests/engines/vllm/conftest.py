import pytest

from . import launch

pytest.register_assert_rewrite("tests.engines.vllm.checks", "tests.engines.checkpoints", "tests.engines.tracing")


def pytest_report_header():
    return f"vLLM's model runner: {'V2' if launch.IS_V2 else 'V1'}"
