.PHONY: gpu-check-metax

# Holds the MetaX kernels, built by nvcc, to the suite on an NVIDIA card. `gpu-check` calls it, and sets OUT.
gpu-check-metax:
	mkdir -p "$(OUT)"
	MOE_HAL_METAX_ON_NVIDIA=1 $(PYTHON) -m moe_hal conform --device metax --complete \
		--report "$(OUT)/conformance-metax.json" $(METAX_CHECK_FLAGS)
