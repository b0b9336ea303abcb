# Checks the VNNI kernels on a CPU that has AVX-512 but not VNNI. See tests/ops/soft_vnni.h.

.PHONY: soft-vnni-tests

ifeq ($(shell grep -m1 -owE 'avx512bw|avx512_vnni' /proc/cpuinfo),avx512bw)

SOFT_VNNI := $(BUILD)/obj/tests/ops/soft_vnni.o

$(SOFT_VNNI): shared/cpu/isa_avx512vnni.c tests/ops/soft_vnni.h
	$(compile) -include tests/ops/soft_vnni.h

# The object comes first, so the archive's own is never pulled in.
$(CHECK_OPS)-soft-vnni: $(SOFT_VNNI) $(call objects_of,$(call sources_in,tests/ops)) $(SHARED)
	$(link)

soft-vnni-tests: $(CHECK_OPS)-soft-vnni
	$< --only linear cpu avx512vnni

test-programs: $(CHECK_OPS)-soft-vnni
test: soft-vnni-tests

endif
