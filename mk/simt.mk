# The operations of each backend against the reference.

.PHONY: ops-tests

CHECK_OPS := $(BUILD)/tests/check-ops

$(CHECK_OPS): $(call objects_of,$(call sources_in,tests/ops)) $(SHARED)
	$(link)

ops-tests: $(CHECK_OPS)
	$(CHECK_OPS) cpu

test-programs: $(CHECK_OPS)
test: ops-tests
