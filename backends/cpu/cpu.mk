SIMDE := .toolchains/simde

.PHONY: arm-tools

toolchains: $(SIMDE)/installed

# The headers through which the tests run the AVX-512 and VNNI kernels on a processor that lacks those.
$(SIMDE)/installed: backends/cpu/toolchain.txt
	rm -rf $(SIMDE)
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(SIMDE)" --override-channels --channel conda-forge --file $<
	touch $@

# The cross-compiler and the emulator for the Arm kernels. It needs root, on Debian or Ubuntu.
arm-tools:
	command -v aarch64-linux-gnu-g++ && command -v qemu-aarch64-static || { apt-get update --quiet && \
		apt-get install --yes --quiet --no-install-recommends g++-aarch64-linux-gnu qemu-user-static; }
