# The CUDA backend, build/lib/libcoppice-cuda.so.
#
# NVCC=PATH names the compiler, and NVCC= builds without one. CUDA_ARCHS names the GPUs: by default a
# Jetson's own, and elsewhere all.
# make cuda-objects compiles gpu/ without linking, and so without CUDA's libraries.

.PHONY: cuda cuda-objects always

ifeq ($(origin NVCC),undefined)
NVCC := $(firstword $(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc))
endif
ifeq ($(CUDA_ARCHS),)
override CUDA_ARCHS := $(or $(shell scripts/board-gpu),80 87 89 90a 100f 110a 120f)
endif

GPU_C_SOURCES := $(call sources_in,gpu)
GPU_KERNEL_SOURCES := $(wildcard gpu/kernels/*.cu)
CUDA_LIBRARY := $(BUILD)/lib/libcoppice-cuda.so

# A library with one symbol, and its own copy of the rest.
LINK_BACKEND = $(CXX) -shared $(PROJECT_LDFLAGS) $(LDFLAGS) -Wl,--version-script=gpu/exports.map \
	-static-libstdc++ $(if $(SANITIZE),,-static-libgcc -Wl,--no-undefined)

all: cuda

ifeq ($(NVCC),)

cuda:
	@echo "No nvcc on PATH or in /usr/local/cuda/bin: this build is CPU-only."

cuda-objects $(CUDA_LIBRARY): always
	@echo "This needs nvcc, on PATH or in /usr/local/cuda/bin." >&2; exit 1

else

CUDA_HOME := $(abspath $(dir $(realpath $(shell command -v $(NVCC))))..)
CUDA_LIB_DIR := $(wildcard $(CUDA_HOME)/lib64)
CUDA_RUN_DIR := $(CUDA_LIB_DIR)
CUDA_RUNTIME := -lcudart_static
CUDA_CPPFLAGS := -I. $(if $(filter /usr,$(CUDA_HOME)),,-isystem $(CUDA_HOME)/include)

# An older toolkit, such as JetPack 6's, does not know the newer targets. CUDA 12.8 has none for a
# family (120f), but one for its first member (120a). --list-gpu-code would leave the suffixes out.
NVCC_TARGETS := $(shell $(NVCC) --help | grep -oP '\bsm_\K[0-9]+[af]?' | sort -u)
known_target = $(firstword $(filter $(NVCC_TARGETS),$(1) $(1:f=a)))
BUILT_ARCHS := $(strip $(foreach arch,$(CUDA_ARCHS),$(call known_target,$(arch))))
SKIPPED_ARCHS := $(strip $(foreach arch,$(CUDA_ARCHS),$(if $(call known_target,$(arch)),,$(arch))))

# Unless CXX is given, nvcc chooses: a distribution's own may need an older g++ than the default.
NVCC_HOST = $(if $(filter default,$(origin CXX)),,\
	-ccbin $(firstword $(CXX)) $(addprefix -Xcompiler ,$(wordlist 2,99,$(CXX))))

# -Ofc=max in its place compiles in a third of the time, for a build that is only to be linked.
NVCC_CODEGEN ?= -Xptxas --warn-on-spills

# No PTX is embedded: a driver would compile it without the FP4 conversion, and nobody would know.
PROJECT_NVCCFLAGS = -std=c++17 -O2 --threads 0 $(NVCC_HOST) -Xcompiler -fPIC,-fno-exceptions,-Wno-psabi \
	-Xfatbin -compress-all $(NVCC_CODEGEN) $(if $(WERROR),-Werror all-warnings) \
	$(foreach arch,$(BUILT_ARCHS),-gencode $(GENCODE))

# The slower half of the compiler runs once for each virtual architecture, so targets share one where
# a file uses nothing that tells them apart. sm_89 adds FP8 conversion, sm_90 griddepcontrol and TMA,
# and only FP4 conversion needs a Blackwell's own.
GENCODE = arch=compute_$(arch:87=80),code=sm_$(arch)
$(patsubst %,$(BUILD)/obj/gpu/kernels/%.o,attention_flash encoder grow sampling transfer): GENCODE = \
	arch=compute_$(or $(filter 8%,$(arch:87=80)),90),code=sm_$(arch:f=)
$(BUILD)/obj/gpu/kernels/%_blocks.o: GENCODE = \
	arch=compute_$(if $(filter 8%,$(arch)),80,90),code=sm_$(arch:f=)

CUDA_OBJECTS := $(call objects_of,$(GPU_C_SOURCES)) $(GPU_KERNEL_SOURCES:%.cu=$(BUILD)/obj/%.o)

$(BUILD)/obj/gpu/%.o: PROJECT_CPPFLAGS += $(CUDA_CPPFLAGS)

# Changes only with its content, so that other targets rebuild the kernels.
$(BUILD)/obj/gpu/archs: always
	$(if $(BUILT_ARCHS),,$(error $(NVCC) knows none of CUDA_ARCHS ($(CUDA_ARCHS)). \
		Install a newer CUDA toolkit, or run `make NVCC=` for a CPU-only build))
	@mkdir -p $(@D)
	@echo $(BUILT_ARCHS) | cmp -s - $@ || { echo $(BUILT_ARCHS) >$@; \
		$(if $(SKIPPED_ARCHS),echo "This nvcc is too old for $(SKIPPED_ARCHS:%=sm_%): left out.";) }

$(BUILD)/obj/%.o: %.cu $(BUILD)/obj/gpu/archs
	@mkdir -p $(@D)
	$(NVCC) $(CUDA_CPPFLAGS) -Ishared $(PROJECT_NVCCFLAGS) $(NVCCFLAGS) \
		-MMD -MP -MF $(@:.o=.d) -c -o $@ $<

$(CUDA_LIBRARY): $(CUDA_OBJECTS) $(SHARED) gpu/exports.map
	@mkdir -p $(@D)
	$(LINK_BACKEND) -o $@ $(CUDA_OBJECTS) $(SHARED) \
		$(CUDA_LIB_DIR:%=-L%) $(CUDA_RUN_DIR:%=-Xlinker -rpath=%) \
		-lcublasLt $(CUDA_RUNTIME) -ldl -lrt -lm

cuda: $(CUDA_LIBRARY)
cuda-objects: $(CUDA_OBJECTS)

endif
