# make cross         the programs for aarch64, in build/aarch64, on an x86-64 Debian host
# make cross-check   also checks the NEON kernels, and serves one request, under qemu-user
# make cross-cuda    compiles gpu/ for that host and Thor's GPU; the others' code is the same on any host

.PHONY: sysroot cross cross-check cross-cuda

CROSS_BUILD = $(BUILD)/aarch64
SYSROOT ?= $(abspath $(BUILD))/sysroot-arm64

sysroot: $(SYSROOT)/unpacked

$(SYSROOT)/unpacked: scripts/make-sysroot
	scripts/make-sysroot $(SYSROOT)
	touch $@

cross: sysroot
	$(MAKE) BUILD=$(CROSS_BUILD) CC='aarch64-linux-gnu-gcc --sysroot=$(SYSROOT)' \
		AR=aarch64-linux-gnu-ar programs $(CROSS_BUILD)/tests/make-model

cross-check: cross
	scripts/check-emulated $(CROSS_BUILD) $(SYSROOT)

# A toolkit for x86-64 has no folder of headers for aarch64, but its own serve for any host.
cross-cuda:
	$(MAKE) BUILD=$(CROSS_BUILD)-cuda CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++ \
		CUDA_ARCHS=110a NVCCFLAGS='-isystem $(CUDA_HOME)/include $(NVCCFLAGS)' cuda-objects
