# make sanitize-check   tests/e2e under ASan and UBSan; a report from any process fails it
#
# TEST_PATHS=FILE runs a part.

.PHONY: sanitize-check

SANITIZED := $(BUILD)/sanitize

# It borrows this build's Python, Compose client and router.
sanitize-check: venv
	@mkdir -p $(SANITIZED) && ln -sf -t $(SANITIZED) ../compose ../router
	$(MAKE) BUILD=$(SANITIZED) SANITIZE=address,undefined PYTHON=$(PYTHON) e2e-tests
