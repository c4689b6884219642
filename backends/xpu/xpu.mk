XPU_TOOLCHAIN := .toolchains/xpu

toolchains: $(XPU_TOOLCHAIN)/installed

# Intel's SYCL compiler with its OpenCL CPU runtime: 3 GB, under Intel's licence.
$(XPU_TOOLCHAIN)/installed: backends/xpu/toolchain.txt
	rm -rf $(XPU_TOOLCHAIN)
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(XPU_TOOLCHAIN)" --override-channels --channel conda-forge --file $<
	touch $@

OCLOC := .toolchains/ocloc

.PHONY: xpu-machine-code

# What Intel's GPU compiler makes of the XMX kernel. It takes minutes, so CI does not run it.
xpu-machine-code: setup $(XPU_TOOLCHAIN)/installed $(OCLOC)/bin/ocloc
	PATH="$(CURDIR)/$(OCLOC)/bin:$$PATH" $(BIN)/python backends/xpu/compile_for_cards.py

$(OCLOC)/bin/ocloc:
	bash backends/xpu/install_ocloc.sh $(OCLOC)
