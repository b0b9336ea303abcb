# The operations of each backend against the reference, and the emulator that runs gpu/ without a
# GPU or a CUDA toolkit.

.PHONY: simt ops-tests simt-tests

CHECK_OPS := $(BUILD)/bin/coppice-check
SIMT_LIBRARY := $(BUILD)/tests/libcoppice-simt.so

# It ships, for `coppice doctor` to run.
$(CHECK_OPS): $(BUILD)/obj/tools/check/main.o $(BUILD)/obj/tools.a $(SHARED)
	$(link)

$(BUILD)/obj/tools/check/%.o: PROJECT_CPPFLAGS += -I.

programs: $(CHECK_OPS)

# The emulator's headers take the place of CUDA's, and of gpu/kernels/ptx.cuh. SANITIZE does not
# apply: the sanitizers can't follow its fibers. Kernels trap on what a GPU would get wrong instead.
SIMT_FLAGS = -D_GNU_SOURCE -Itests/simt/include -I. -Ishared -O2 -g1 -fPIC -fvisibility=hidden \
	-Wall -Wextra $(if $(WERROR),-Werror) -MMD -MP
SIMT_CXXFLAGS = -std=c++17 -fno-exceptions -fno-strict-aliasing -fno-math-errno -Wno-psabi
SIMT_KERNEL_FLAGS = -x c++ -O1 -Wno-unknown-pragmas -fsanitize=alignment,shift-exponent \
	-fsanitize-undefined-trap-on-error

SIMT_OBJECTS := $(patsubst %,$(BUILD)/obj/simt/%.o,\
	$(GPU_C_SOURCES) $(GPU_KERNEL_SOURCES) $(wildcard tests/simt/*.cpp))

$(BUILD)/obj/simt/%.c.o: %.c
	@mkdir -p $(@D)
	$(CC) -std=c11 $(SIMT_FLAGS) -fvisibility=default -c -o $@ $<

$(BUILD)/obj/simt/%.cpp.o: %.cpp
	@mkdir -p $(@D)
	$(CXX) $(SIMT_CXXFLAGS) $(SIMT_FLAGS) -c -o $@ $<

# A third of the emulator's time is in this file, and it runs only where it is built.
$(BUILD)/obj/simt/tests/simt/instructions.cpp.o: SIMT_FLAGS += -march=native -ffp-contract=off

$(BUILD)/obj/simt/%.cu.o: %.cu
	@mkdir -p $(@D)
	$(CXX) $(SIMT_CXXFLAGS) $(SIMT_FLAGS) $(SIMT_KERNEL_FLAGS) -c -o $@ $<

# The emulator stands between the backend and gpu_replay, for SIMT_REISSUE, between it and
# /proc/meminfo, for SIMT_MEMORY, and between it and the loader, for SIMT_CUDNN.
LINK_SIMT = $(LINK_BACKEND) -Wl,--wrap=gpu_replay,--wrap=file_read_text,--wrap=dlopen,--wrap=dlsym

$(SIMT_LIBRARY): $(SIMT_OBJECTS) $(SHARED) gpu/exports.map
	@mkdir -p $(@D)
	$(LINK_SIMT) -o $@ $(SIMT_OBJECTS) $(SHARED) -lm

SIMT_NVML := $(BUILD)/tests/nvml/libnvidia-ml.so.1

$(SIMT_NVML): tests/simt/nvml/nvml.c
	@mkdir -p $(@D)
	$(CC) -shared -fPIC -Wall -Wextra -o $@ $<

simt: $(SIMT_LIBRARY) $(SIMT_NVML)

$(BUILD)/tidy/gpu/%.ok: TIDY_FLAGS += -Itests/simt/include

# tests/simt/faults/FILE.NAME.sed spoils a copy of the kernels, of which FILE.cu is built again.
FAULTS := $(BUILD)/tests/faults
FAULTY_LIBRARIES := $(patsubst tests/simt/faults/%.sed,$(FAULTS)/%.so,$(wildcard tests/simt/faults/*))

$(FAULTS)/%.o: tests/simt/faults/%.sed $(filter %.cu.o,$(SIMT_OBJECTS))
	@rm -rf $(FAULTS)/$* && mkdir -p $(FAULTS)/$*/gpu && cp -r gpu/kernels $(FAULTS)/$*/gpu
	sed -i -f $< $(FAULTS)/$*/gpu/kernels/*
	@if diff -rq gpu/kernels $(FAULTS)/$*/gpu/kernels >/dev/null; then \
		echo "$< no longer changes anything" >&2; exit 1; fi
	$(CXX) $(SIMT_CXXFLAGS) -Itests/simt/include -I$(FAULTS)/$* $(SIMT_FLAGS) \
		$(SIMT_KERNEL_FLAGS) -O0 -c -o $@ $(FAULTS)/$*/gpu/kernels/$(basename $*).cu

$(FAULTS)/%.so: $(FAULTS)/%.o $(SIMT_OBJECTS) $(SHARED)
	$(LINK_SIMT) -o $@ $(filter-out %/$(basename $*).cu.o,$^) -lm

$(BUILD)/tests/footprint: $(BUILD)/obj/services/decode.a

ops-tests: $(CHECK_OPS)
	$(CHECK_OPS) cpu

# Between them: both orders, and conversions in hardware and in software. Then what tuning may
# choose instead, on the cases of 64 to 69 rows.
simt-tests: $(CHECK_OPS) $(SIMT_LIBRARY)
	SIMT_DEVICE=blackwell SIMT_ORDER=forward $(CHECK_OPS) cuda $(SIMT_LIBRARY)
	SIMT_DEVICE=ampere SIMT_ORDER=reverse $(CHECK_OPS) cuda $(SIMT_LIBRARY)
	$(CHECK_OPS) --candidate 1 --only rows=6 cuda $(SIMT_LIBRARY)
	SIMT_ORDER=reverse $(CHECK_OPS) --candidate 2 --only rows=6 cuda $(SIMT_LIBRARY)

e2e-programs: simt $(patsubst %,$(FAULTS)/%.so,\
	rows.write-past-output sampling.write-past-scratch transfer.late-wait linear_steps.short-expansion)
test-programs: $(FAULTY_LIBRARIES)
test: ops-tests simt-tests
