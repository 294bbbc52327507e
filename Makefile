# Each target sets up what it needs in $(VENV). It takes Python 3.10+ and a C++ compiler.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
OLDEST_TRANSFORMERS = 5.17.0
TRITON ?= 3.9.0
SHARE ?= 0.1
IN_PARALLEL = -n 2 --dist loadfile
BIN = $(VENV)/bin
KERNELS = $(wildcard csrc/*.h csrc/*.cpp csrc/builds/*.cpp) setup.py

.PHONY: demo test test-slow test-models test-oldest test-triton test-compile gpu-check lint bench

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/pytest -q

test-slow test-oldest: export OMP_NUM_THREADS = 1

test-slow: $(VENV)/.dev
	$(BIN)/pytest -q $(IN_PARALLEL) -m slow

test-models: $(VENV)/.dev
	$(BIN)/pytest -q -m zoo

# The oldest release goes in a folder of its own, in front of the newest, whose pytest plug-in it lacks.
test-oldest: $(VENV)/.dev
	$(BIN)/pip install -q --upgrade --target $(VENV)/oldest transformers==$(OLDEST_TRANSFORMERS) numpy==$$($(BIN)/python -c "import numpy; print(numpy.__version__)")
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(abspath $(VENV)/oldest) $(BIN)/pytest -q -p xdist.plugin $(IN_PARALLEL) -m "not slow and not gpu" tests/hf tests/zoo

# With no GPU: the Triton kernels in the interpreter. SHARE=1 runs every example of the property suite.
test-triton: $(VENV)/triton-$(TRITON)
	HF_ATTN_SCORES_TEST_SHARE=$(SHARE) PYTHONPATH=$(abspath $<) $(BIN)/python -m benchmarks.gpu_check --small

# With no GPU: the Triton kernels compiled for each chip, and our calls into flash-attn.
test-compile: $(VENV)/triton-$(TRITON)
	$(BIN)/pip install -q -e ".[flash-attn]"
	PYTHONPATH=$(abspath $<) $(BIN)/pytest -q -n auto -m gpu tests/gpu/test_ahead_of_time.py tests/gpu/test_flash_attn.py

gpu-check:
	$(PYTHON) setup.py -q build_ext --inplace
	$(PYTHON) -m benchmarks.gpu_check

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(SECTIONS)

# The interpreter of Triton 3.6 needs numpy below 2.4.
$(VENV)/triton-%: | $(VENV)/.dev
	$(BIN)/pip install -q --no-deps --target $@ triton==$* "numpy<2.4"

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml $(KERNELS) | $(BIN)/pip
	$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q -e .
	@touch $@

$(VENV)/.dev: pyproject.toml $(KERNELS) | $(BIN)/pip
	$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q -e ".[dev]"
	@touch $@ $(VENV)/.installed
