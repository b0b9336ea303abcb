# tests/fuzz/NAME.c is a libFuzzer target, built with clang under ASan and UBSan. It starts from the
# files in tests/fuzz/NAME.seeds/, and uses the words in tests/fuzz/NAME.dict if there is one.
#
# make fuzz-check   a short run of each, with a fixed seed
# make fuzz-NAME    one of them for FUZZ_SECONDS, keeping its corpus in build/fuzz/NAME.corpus
#
# An input that fails is saved as NAME-crash-... beside the program, which replays a file given it.

FUZZ_CC ?= clang-14
FUZZ_SECONDS ?= 600
FUZZ_RUNS ?= 1500
FUZZ_RUNS_schema ?= 300
FUZZ_MAX_BYTES ?= 4096

# A short run is over sooner without the optimiser, which triples the time of these compiles.
FUZZ_IS_SHORT := $(filter fuzz-check%,$(MAKECMDGOALS))
FUZZ := $(BUILD)/$(if $(FUZZ_IS_SHORT),fuzz-check,fuzz)
FUZZ_NAMES := $(basename $(notdir $(wildcard tests/fuzz/*.c)))
FUZZ_SANITIZE = address,undefined -fno-sanitize-recover=all

.PHONY: fuzz-check $(FUZZ_NAMES:%=fuzz-%) $(FUZZ_NAMES:%=fuzz-check-%)

# Only the code that parses outside input is instrumented, since these compiles are slow. The rest
# comes from the ordinary build. FUZZ_PARTS_NAME lists the sources that a target exercises.
FUZZ_BASE := $(addprefix shared/base/,buffer.c json.c utf8.c)
FUZZ_PARTS_template := $(wildcard services/tokenizer/jinja/*.c services/tokenizer/text/*.c)
FUZZ_PARTS_tokenizer := $(filter-out %/main.c,$(call sources_in,services/tokenizer))
FUZZ_PARTS_safetensors := $(addprefix shared/checkpoint/,safetensors.c tensor.c)
FUZZ_PARTS_gguf := $(addprefix shared/checkpoint/,gguf.c gguf_name.c tensor.c) \
	$(FUZZ_PARTS_tokenizer)
FUZZ_PARTS_calls := $(wildcard services/gateway/reply/*.c)
FUZZ_PARTS_schema := $(wildcard shared/grammar/*.c)
FUZZ_PARTS_image := $(addprefix shared/image/,header.c decode.c resize.c)
FUZZ_PARTS_request := $(filter-out %/main.c,$(call sources_in,services/gateway))

$(FUZZ)/obj/%.o: %.c $(PROTO_HEADERS)
	@mkdir -p $(@D)
	$(FUZZ_CC) $(PROJECT_CPPFLAGS) -I. -std=c11 $(if $(FUZZ_IS_SHORT),-O0,-O1) -gline-tables-only \
		-fsanitize=fuzzer-no-link,$(FUZZ_SANITIZE) -MMD -MP -c -o $@ $<

-include $(shell find $(FUZZ)/obj -name '*.d' 2>/dev/null)

fuzz_objects = $(patsubst %.c,$(FUZZ)/obj/%.o,$(1))
fuzz_run = $(FUZZ)/$(1) -max_len=$(FUZZ_MAX_BYTES) -timeout=60 -artifact_prefix=$(FUZZ)/$(1)- \
	$(addprefix -dict=,$(wildcard tests/fuzz/$(1).dict))

define fuzz_target
$(BUILD)/obj/$(notdir $(FUZZ))/$(1).a: $(call fuzz_objects,$(FUZZ_PARTS_$(1)))
$(FUZZ)/$(1): $(call fuzz_objects,tests/fuzz/$(1).c $(FUZZ_BASE)) $(BUILD)/obj/$(notdir $(FUZZ))/$(1).a $(SHARED)
	$(FUZZ_CC) -pthread -fsanitize=fuzzer,$(FUZZ_SANITIZE) -o $$@ $$^ $(LIBS)

fuzz-$(1): $(FUZZ)/$(1)
	mkdir -p $$<.corpus
	$(call fuzz_run,$(1)) -max_total_time=$(FUZZ_SECONDS) -print_final_stats=1 \
		$$<.corpus tests/fuzz/$(1).seeds

fuzz-check-$(1): $(FUZZ)/$(1)
	rm -rf $$<.check && mkdir $$<.check
	$(call fuzz_run,$(1)) -seed=1 -runs=$(or $(FUZZ_RUNS_$(1)),$(FUZZ_RUNS)) \
		$$<.check tests/fuzz/$(1).seeds \
		>$$<.log 2>&1 || { tail -n 80 $$<.log; exit 1; }
	@echo "fuzz $(1): $$$$(tail -n 1 $$<.log)"
endef
$(foreach name,$(FUZZ_NAMES),$(eval $(call fuzz_target,$(name))))

$(FUZZ)/schema: $(call fuzz_objects,tests/support/wander.c)

fuzz-check: $(FUZZ_NAMES:%=fuzz-check-%)
