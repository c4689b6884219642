VLLM := .toolchains/vllm
VLLM_PINS := tests/integrations/vllm/environment
# uv installs these 150 packages in a fraction of pip's time.
VLLM_INSTALL := $(VLLM)/bin/uv pip install --quiet --python $(VLLM) --no-deps

.PHONY: vllm

# vLLM has an environment of its own, since it needs an older transformers than the other tests do.
vllm: $(VLLM)/installed
	$(VLLM)/bin/pip install --quiet --no-deps --no-build-isolation --editable .

# pip fetches torch, so that it is the build that `make setup` gets.
$(VLLM)/installed: $(VLLM_PINS)/engine.txt $(VLLM_PINS)/requirements.txt
	rm -rf $(VLLM)
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/pip install --quiet --no-compile --constraint constraints.txt --constraint $(VLLM_PINS)/requirements.txt torch uv
	$(VLLM_INSTALL) -r $(VLLM_PINS)/requirements.txt
	$(VLLM_INSTALL) --require-hashes -r $(VLLM_PINS)/engine.txt
	touch $@
