# make sanitize-check   tests/e2e under ASan and UBSan; a report from any process fails it
#                       TEST_PATHS=FILE runs a part
# make tsan-check       the thread pool's and the gateway threads' tests under ThreadSanitizer

.PHONY: sanitize-check tsan-check

SANITIZED := $(BUILD)/sanitize

# It borrows this build's Python, Compose client and router.
sanitize-check: venv
	@mkdir -p $(SANITIZED) && ln -sf -t $(SANITIZED) ../compose ../router
	$(MAKE) BUILD=$(SANITIZED) SANITIZE=address,undefined PYTHON=$(PYTHON) e2e-tests

# Compiled in one go from the few files that it needs, which takes seconds.
TSAN_SOURCES := tests/unit/main.c tests/unit/shared/test_threads.c \
	tests/unit/gateway/test_offload.c services/gateway/http/offload.c $(addprefix shared/base/,\
	buffer.c error.c file.c log.c memory.c threads.c utf8.c)

$(BUILD)/tests/threads-tsan: $(TSAN_SOURCES) $(wildcard shared/base/*.h)
	@mkdir -p $(@D)
	$(CC) -std=c11 -O1 -g -fsanitize=thread -pthread -D_GNU_SOURCE -Ishared -I. \
		-ffunction-sections -Wl,--gc-sections -o $@ $(TSAN_SOURCES) -levent \
		$(shell $(PKG_CONFIG) --libs check)

# GCC 12's runtime fails at start-up under the address randomisation of recent kernels.
tsan-check: $(BUILD)/tests/threads-tsan
	TSAN_OPTIONS=halt_on_error=1 $(shell setarch -R true 2>/dev/null && echo setarch -R) $<
