# Tests. tests/unit/AREA/*.c is one Check program, linked with the service or tools of that name.

.PHONY: test unit-tests python-tests e2e-tests other-python-tests test-programs e2e-programs

UNIT_AREAS := $(notdir $(patsubst %/,%,$(wildcard tests/unit/*/)))
UNIT_TESTS := $(UNIT_AREAS:%=$(BUILD)/tests/unit-%)
PARTS_tools := tools
PARTS_engine := services/cache services/prefill services/decode
parts_for_area = $(patsubst %,$(BUILD)/obj/%.a,$(or $(PARTS_$(1)),$(wildcard services/$(1))))

$(BUILD)/obj/tests/%.o: PROJECT_CPPFLAGS += -I.
# Optimising Check's macros takes longer than it saves.
$(BUILD)/obj/tests/unit/%.o: override CFLAGS := $(patsubst -O%,-O1,$(CFLAGS))

define unit_test
$(BUILD)/tests/unit-$(1): $(call objects_of,$(wildcard tests/unit/*.c tests/unit/$(1)/*.c)) \
		$(call parts_for_area,$(1)) $(BUILD)/obj/tests/support.a $(SHARED)
	$$(link) $$(shell $(PKG_CONFIG) --libs check)
endef
$(foreach area,$(UNIT_AREAS),$(eval $(call unit_test,$(area))))

# The part that is also run for aarch64.
$(BUILD)/tests/unit-cpu-kernels: $(call objects_of,tests/unit/main.c tests/unit/shared/test_cpu_kernels.c) \
		$(BUILD)/obj/tests/support.a $(SHARED)
	$(link) $(shell $(PKG_CONFIG) --libs check)

$(BUILD)/obj/tests/support.a: $(call objects_of,$(call sources_in,tests/support))

# tests/drivers/NAME.c gives the Python tests a command line into code that has no route of its own.
DRIVERS := $(patsubst tests/drivers/%.c,$(BUILD)/tests/%,$(wildcard tests/drivers/*.c))
$(DRIVERS): $(BUILD)/tests/%: $(BUILD)/obj/tests/drivers/%.o $(BUILD)/obj/tests/support.a $(SHARED)
	$(CC) $(PROJECT_LDFLAGS) $(LDFLAGS) -o $@ $(filter-out $(SHARED),$^) $(SHARED) $(LIBS)
$(DRIVERS): | $(BUILD)/tests

# These two run the services' own code, without the bus.
$(BUILD)/tests/text: $(BUILD)/obj/services/tokenizer.a
$(BUILD)/tests/grammar: $(BUILD)/obj/services/tokenizer.a \
	$(call objects_of,$(wildcard services/gateway/reply/*.c))

$(BUILD)/tests:
	mkdir -p $@

e2e-programs: programs $(addprefix $(BUILD)/tests/,faulty-worker footprint logits make-model)
test-programs: e2e-programs $(UNIT_TESTS) $(DRIVERS)

unit-tests: $(UNIT_TESTS)
	@set -e; for program in $^; do $$program; done

# `make test` runs them in two parts, so that with -j one computes while the other waits for servers.
e2e-tests: TEST_PATHS = tests/e2e
other-python-tests: TEST_PATHS = --ignore tests/e2e

e2e-tests: e2e-programs
python-tests other-python-tests: test-programs
python-tests e2e-tests other-python-tests:
	COPPICE_TEST_BUILD=$(BUILD) COPPICE_TEST_SANITIZE=$(SANITIZE) \
		$(PYTHON) -m pytest $(TEST_PATHS) $(PYTEST_FLAGS)

test: unit-tests
