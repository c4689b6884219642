# The small cases, so that it ends and writes its report within the time that `gpu-check` gives it.
METAX_CHECK_FLAGS ?= --size small

.PHONY: gpu-check-metax

# Holds the MetaX kernels, built by nvcc, to the suite on an NVIDIA card. `gpu-check` calls it, and sets OUT.
gpu-check-metax:
	mkdir -p "$(OUT)"
	MOE_HAL_METAX_ON_NVIDIA=1 $(PYTHON) -m moe_hal conform --device metax --complete \
		--report "$(OUT)/conformance-metax.json" $(METAX_CHECK_FLAGS)
