# make            the programs, in build/bin, and the CUDA backend if nvcc is found
# make test       everything that needs no GPU and no download
#
# BUILD=DIR builds elsewhere; SANITIZE=address,undefined or SANITIZE=thread instruments the build.

BUILD ?= build
CFLAGS ?= -O3 -g
PKG_CONFIG ?= pkg-config
PYTHON ?= $(BUILD)/venv/bin/python
VERSION := $(shell cat VERSION)

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.PHONY: all programs clean

# The CPU backend's bits must not depend on which multiplications the compiler chooses to fuse.
PROJECT_CFLAGS = -std=c11 -Wall -Wextra -Wshadow -Wstrict-prototypes $(if $(WERROR),-Werror) \
	-fPIC -pthread -ffp-contract=off -fno-math-errno $(SANITIZE_FLAGS)
# Newer nanopb packages keep their headers in a folder.
PROJECT_CPPFLAGS = -D_GNU_SOURCE -Ishared \
	$(addprefix -isystem ,$(BUILD)/proto $(wildcard /usr/include/nanopb))
# gcc takes UBSan's own tests for null as paths on which snprintf is given one.
SANITIZE_FLAGS = $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all \
	-fno-omit-frame-pointer -Wno-format-truncation)
PROJECT_LDFLAGS = -pthread -Wl,--as-needed $(SANITIZE_FLAGS)
LIBS = -lprotobuf-nanopb -lzmq -levent -lmicrohttpd -ljson-c -lpcre2-8 -lutf8proc -lxxhash \
	-lcurl -lcrypto -ljpeg -lpng -lwebpdemux -lwebp -ledit -ldl -lm

objects_of = $(patsubst %.c,$(BUILD)/obj/%.o,$(1))
sources_in = $(wildcard $(1)/*.c $(1)/*/*.c $(1)/*/*/*.c)
compile = mkdir -p $(@D) && \
	$(CC) $(PROJECT_CPPFLAGS) $(CPPFLAGS) $(PROJECT_CFLAGS) $(CFLAGS) -MMD -MP -c -o $@ $<
link = mkdir -p $(@D) && $(CC) $(PROJECT_LDFLAGS) $(LDFLAGS) -o $@ $^ $(LIBS)

# Messages

PROTOS := $(wildcard proto/*.proto)
PROTO_SOURCES := $(PROTOS:proto/%.proto=$(BUILD)/proto/%.pb.c)
PROTO_HEADERS := $(PROTO_SOURCES:.c=.h)
# Its place differs from one nanopb package to the next.
NANOPB_PROTO_DIR = $(dir $(or \
	$(shell find /usr/lib/python3* /usr/include /usr/share /usr/local -name nanopb.proto \
		-print -quit 2>/dev/null),\
	$(error nanopb is not installed; run scripts/install-packages build)))

$(PROTO_SOURCES) $(PROTO_HEADERS) &: $(PROTOS)
	@mkdir -p $(BUILD)/proto
	protoc -Iproto -I$(NANOPB_PROTO_DIR) --nanopb_out=$(BUILD)/proto $(PROTOS)

# Objects

$(BUILD)/obj/%.o: %.c $(PROTO_HEADERS)
	$(compile)

# The build id is a digest of the product's sources. Only version.o holds it, so a change to them
# compiles that again and links everything.
BUILD_ID := $(shell find VERSION gpu proto services shared tools -name '[!.]*' ! -type d \
	-regextype egrep -regex 'VERSION|.*\.(c|h|cu|cuh|proto|map|html|css|js)' | LC_ALL=C sort | \
	xargs -d '\n' sha256sum | sha256sum | cut -c 1-12)

$(BUILD)/obj/build-id/$(BUILD_ID):
	@rm -rf $(@D) && mkdir -p $(@D) && touch $@

$(BUILD)/obj/shared/base/version.o: $(BUILD)/obj/build-id/$(BUILD_ID)
$(BUILD)/obj/shared/base/version.o $(BUILD)/tidy/shared/base/version.ok: \
	PROJECT_CPPFLAGS += -DCOPPICE_BUILD='"$(BUILD_ID)"'
$(BUILD)/obj/shared/base/version.o: PROJECT_CPPFLAGS += -DCOPPICE_VERSION='"$(VERSION)"'

-include $(shell find $(BUILD)/obj -type f -name '*.d' 2>/dev/null)

# Archives: the shared code, and each program's own without its main(), for tests to link too.

SHARED := $(BUILD)/obj/shared.a
parts_of = $(call objects_of,$(filter-out %/main.c,$(call sources_in,$(1))))

$(BUILD)/obj/%.a:
	@mkdir -p $(@D) && rm -f $@
	$(AR) rcs $@ $^

$(SHARED): $(call objects_of,$(call sources_in,shared) $(PROTO_SOURCES))

# Programs

ROLES := gateway tokenizer prefill decode cache
PROGRAMS := $(BUILD)/bin/coppice $(ROLES:%=$(BUILD)/bin/coppice-%)

define program # its name, its folder
$(BUILD)/obj/$(2).a: $(call parts_of,$(2))
$(BUILD)/bin/$(1): $(BUILD)/obj/$(2)/main.o $(BUILD)/obj/$(2).a $(SHARED)
	$$(link)
endef
$(eval $(call program,coppice,tools))
$(foreach role,$(ROLES),$(eval $(call program,coppice-$(role),services/$(role))))

all: programs
programs: $(PROGRAMS)

clean:
	rm -rf $(BUILD)

# The longest tests come first, so that with -j the others run beside them.
test: e2e-tests other-python-tests

include $(sort $(wildcard scripts/make/*.mk))
