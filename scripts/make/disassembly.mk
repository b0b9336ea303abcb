# make check-disassembly   checks the instructions of the kernels for Thor, and that none spills

.PHONY: check-disassembly

# The control: plain sm_110 has no FP4 conversion, so the check must refuse its GEMMs.
CONTROL_CUBINS := $(BUILD)/obj/gpu/kernels/linear.sm_110.cubin
KERNEL_OBJECTS := $(GPU_KERNEL_SOURCES:%.cu=$(BUILD)/obj/%.o)

$(BUILD)/obj/%.sm_110.cubin: %.cu $(BUILD)/obj/%.o
	$(NVCC) $(CUDA_CPPFLAGS) -Ishared -std=c++17 $(NVCC_HOST) $(NVCCFLAGS) -arch=sm_110 -cubin -o $@ $<

check-disassembly: cuda-objects $(CONTROL_CUBINS) \
		$(if $(filter-out $(BUILD)/venv/%,$(PYTHON)),,$(BUILD)/venv/requirements-disassembly.done)
	$(PYTHON) tests/disassembly/check_kernels.py $(KERNEL_OBJECTS) --control $(CONTROL_CUBINS)
