import llama_cpp
import pytest

from ...support.texts import SMOLLM
from ..checkpoints import gguf


def pytest_report_header():
    return f"llama-cpp-python {llama_cpp.__version__}"


@pytest.fixture
def load():
    opened = []

    def load_llama(name=SMOLLM, **options):
        opened.append(llama_cpp.Llama(gguf(name), **{"n_ctx": 512, "n_threads": 2, "verbose": False, **options}))
        return opened[-1]

    yield load_llama
    for llama in opened:
        llama.close()
