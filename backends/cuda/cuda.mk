# `gpu-check` uses the machine's own Python and torch, since a GPU machine may have no network to fill .venv from.
WHEELS ?= .whl
OUT ?= build/gpu-check
SUITE_SECONDS ?= 360
GPU_BENCH_FLAGS ?= --tokens 1,8,64,512,2048,8192 --seconds 0.3
GPU_SITE := $(abspath build/gpu-site)
GPU_BENCH = $(PYTHON) -m moe_hal bench --device cuda $(GPU_BENCH_FLAGS)

.PHONY: gpu-check gpu-site gpu-check-cuda gpu-bench cuda-variants

# The suites share the card. The benchmark has it alone, and runs even if they fail.
gpu-check: gpu-site
	export PYTHONPATH="$(GPU_SITE)" PYTHONUNBUFFERED=1; \
	timeout $(SUITE_SECONDS) $(MAKE) --keep-going -j2 --output-sync gpu-check-cuda gpu-check-metax; suites=$$?; \
	$(MAKE) gpu-bench && exit $$suites

gpu-site:
	$(PYTHON) backends/cuda/install_offline.py --wheels "$(WHEELS)" "$(GPU_SITE)"

# It stops taking cases early enough to finish those in hand and write its report.
gpu-check-cuda:
	$(PYTHON) backends/cuda/conform_in_parallel.py --seconds $$(($(SUITE_SECONDS) - 45)) $(CUDA_CHECK_FLAGS) \
		"$(OUT)/conformance.json"

gpu-bench:
	mkdir -p "$(OUT)"
	$(GPU_BENCH) --json "$(OUT)/bench.json"
	$(GPU_BENCH) --backward --json "$(OUT)/bench-backward.json"
	$(GPU_BENCH) --formats fp8,int4,mxfp4 --json "$(OUT)/bench-formats.json"

cuda-variants: setup
	MOE_HAL_CUDA_ALL_VARIANTS=1 $(BIN)/pytest tests/backends/cuda/test_cuda_compiled.py
