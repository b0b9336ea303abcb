# make cross         the programs for aarch64, in build/aarch64, on an x86-64 Debian host
# make cross-check   also serves one request with them under qemu-user

.PHONY: sysroot cross cross-check

CROSS_BUILD = $(BUILD)/aarch64
SYSROOT ?= $(abspath $(BUILD))/sysroot-arm64

sysroot: $(SYSROOT)/unpacked

$(SYSROOT)/unpacked: scripts/make-sysroot
	scripts/make-sysroot $(SYSROOT)
	touch $@

cross: sysroot
	$(MAKE) BUILD=$(CROSS_BUILD) CC='aarch64-linux-gnu-gcc --sysroot=$(SYSROOT)' \
		AR=aarch64-linux-gnu-ar programs $(CROSS_BUILD)/tests/make-model

cross-check: cross
	scripts/check-emulated $(CROSS_BUILD) $(SYSROOT)
