.PHONY: cuda-variants

cuda-variants: setup
	MOE_HAL_CUDA_ALL_VARIANTS=1 $(BIN)/pytest tests/backends/cuda/test_cuda_compiled.py
