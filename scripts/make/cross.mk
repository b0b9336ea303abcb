# For aarch64, on an x86-64 Debian host:
#
# make cross            the programs, in build/aarch64
# make cross-check      also checks the NEON kernels, and serves one request, under qemu-user
# make cross-count      counts the NEON kernels' instructions there
# make cross-cuda       the CUDA backend for a Thor, linked with NVIDIA's aarch64 libraries
# make jetpack6-check   cross-check, and the backend for an Orin, with JetPack 6's compilers and headers

.PHONY: sysroot cross cross-check cross-count cross-cuda cross-cuda-libraries
.PHONY: jetpack6 cross-jetpack6 jetpack6-check

CROSS_BUILD = $(BUILD)/aarch64
SYSROOT ?= $(abspath $(BUILD))/sysroot-arm64

# $(call cross_make,FOLDER,SUFFIX OF THE COMPILERS)
cross_make = $(MAKE) BUILD=$(1) CC='aarch64-linux-gnu-gcc$(2) --sysroot=$(SYSROOT)' \
	CXX=aarch64-linux-gnu-g++$(2) AR=aarch64-linux-gnu-ar

# $(call cross_programs,FOLDER)
cross_programs = $(addprefix $(1)/,$(BUNDLED_NAMES) tests/make-model tests/unit-cpu-kernels)

sysroot: $(SYSROOT)/unpacked

$(SYSROOT)/unpacked: scripts/make-sysroot
	scripts/make-sysroot $(SYSROOT)
	touch $@

cross: sysroot
	+$(call cross_make,$(CROSS_BUILD)) $(call cross_programs,$(CROSS_BUILD))

cross-check: cross
	scripts/check-emulated $(CROSS_BUILD) $(SYSROOT)

cross-count: sysroot
	+$(call cross_make,$(CROSS_BUILD)) $(CROSS_BUILD)/tests/kernel-cases
	scripts/count-instructions $(CROSS_BUILD) $(SYSROOT)

CROSS_CUDA_LIBRARIES ?= $(abspath $(BUILD))/cuda-arm64
CROSS_CUDA_LIBRARY = $(CROSS_BUILD)-cuda/lib/libcoppice-cuda.so

cross-cuda-libraries: $(CROSS_CUDA_LIBRARIES)/libcublasLt.so

$(CROSS_CUDA_LIBRARIES)/libcublasLt.so:
	scripts/fetch-arm64-cuda $(@D) "$$($(NVCC) --version | grep -oP 'release \K[0-9.]+')"

# A toolkit for x86-64 has no folder of headers for aarch64, but its own serve for any host.
cross-cuda: sysroot cross-cuda-libraries
	+$(call cross_make,$(CROSS_BUILD)-cuda) CUDA_ARCHS=110a \
		NVCCFLAGS='-isystem $(CUDA_HOME)/include $(NVCCFLAGS)' CUDA_LIB_DIR=$(CROSS_CUDA_LIBRARIES) \
		CUDA_RUN_DIR=/usr/local/cuda/lib64 $(CROSS_CUDA_LIBRARY)

JETPACK6 ?= $(abspath $(BUILD))/jetpack6
JETPACK6_BUILD = $(CROSS_BUILD)-jetpack6
JETPACK6_CUDA_LIBRARIES ?= $(CROSS_CUDA_LIBRARIES)-jetpack6
JETPACK6_CUDA_LIBRARY = $(JETPACK6_BUILD)/lib/libcoppice-cuda.so

jetpack6: $(JETPACK6)/unpacked $(JETPACK6_CUDA_LIBRARIES)/libcublasLt.so

$(JETPACK6_CUDA_LIBRARIES)/libcublasLt.so:
	scripts/fetch-arm64-cuda $(@D) 12.6

$(JETPACK6)/unpacked: scripts/fetch-jetpack6
	scripts/fetch-jetpack6 $(JETPACK6)
	touch $@

# The programs are linked and run with the sysroot's newer builds of the same libraries. CUDA 12's
# runtime differs between Jetsons and servers, so the backend loads the board's own.
cross-jetpack6: sysroot jetpack6
	+PATH=$(JETPACK6)/bin:$$PATH $(call cross_make,$(JETPACK6_BUILD),-11) \
		CPPFLAGS='-isystem $(JETPACK6)/include' NVCC=$(JETPACK6)/cuda/bin/nvcc CUDA_ARCHS=87 \
		CUDA_LIB_DIR=$(JETPACK6_CUDA_LIBRARIES) CUDA_RUN_DIR=/usr/local/cuda/lib64 \
		CUDA_RUNTIME=-l:libcudart.so.12 $(call cross_programs,$(JETPACK6_BUILD)) $(JETPACK6_CUDA_LIBRARY)

jetpack6-check: cross-jetpack6
	scripts/check-emulated $(JETPACK6_BUILD) $(SYSROOT)
