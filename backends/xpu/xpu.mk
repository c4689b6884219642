XPU_TOOLCHAIN := .toolchains/xpu

toolchains: $(XPU_TOOLCHAIN)/installed

# Intel's SYCL compiler with its OpenCL CPU runtime: 3 GB, under Intel's licence.
$(XPU_TOOLCHAIN)/installed: backends/xpu/toolchain.txt
	rm -rf $(XPU_TOOLCHAIN)
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(XPU_TOOLCHAIN)" --override-channels --channel conda-forge --file $<
	touch $@
