PYTHON ?= python3
BIN := .venv/bin
CXX_SOURCES = $(shell git ls-files '*.h' '*.cpp')

.PHONY: setup toolchains demo test oldest gpu-check lint format

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt requirements-hosts.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps --requirement requirements-hosts.txt
	touch $@

demo: setup
	$(BIN)/moe-hal generate --prompt "What is a mixture of experts? Answer in two sentences."

# Waiting threads must sleep, or two workers' thread pools would spin against each other.
test: setup
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
	@test -e $(VLLM)/installed || echo 'The tests of vLLM were skipped. `make vllm` builds their environment.'

# The CPU tests on the oldest torch and transformers that pyproject.toml allows. CI does not run this.
OLDEST := .toolchains/oldest
oldest:
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet 'setuptools>=77' 'torch==2.10.*' 'transformers==5.17.*' --editable '.[dev]'
	OMP_WAIT_POLICY=passive $(OLDEST)/bin/pytest --numprocesses 2 --dist loadfile \
		$(addprefix --ignore tests/backends/,cuda xpu metax) \
		--ignore tests/layers/test_megatron.py --ignore tests/integrations/test_torchtitan.py --ignore tests/integrations/vllm

# With the machine's own Python and torch, since a GPU machine may have no network to fill .venv from.
OUT ?= build/gpu-check
gpu-check:
	$(PYTHON) gpu_check.py --out "$(OUT)" $(GPU_CHECK_FLAGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: setup
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_SOURCES)

include backends/*/*.mk tools/vllm/vllm.mk
