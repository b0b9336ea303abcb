# make gpu-check   checks the CUDA backend on this machine's GPU
# make dist        a bundle that does the same, and serves, on a machine with no build tools
# make dist BOARD=thor   that bundle for a Thor, from the builds of cross.mk
# make packages    such a bundle, and a .deb of it, for JetPack 6 (Orin) and for JetPack 7 (Thor)

.PHONY: gpu-check dist packages package-jetpack6 package-jetpack7

$(BUILD)/tests/check-serving: $(call objects_of,$(call sources_in,tests/gpu)) \
		$(BUILD)/obj/tools.a $(BUILD)/obj/tests/support.a $(SHARED)
	$(link)

$(BUILD)/gpu-check: tests/gpu/gpu-check
	install -D $< $@

BUNDLED_PROGRAMS := $(PROGRAMS) $(BUILD)/bin/coppice-check \
	$(addprefix $(BUILD)/tests/,check-serving logits)
BUNDLED_NAMES := $(BUNDLED_PROGRAMS:$(BUILD)/%=%)

gpu-check: $(CUDA_LIBRARY) $(BUNDLED_PROGRAMS) $(BUILD)/gpu-check
	$(BUILD)/gpu-check

# CROSS=cross-jetpack6 takes the programs from that build, which a Thor runs too.
CROSS ?= cross

# $(call cross_bundle,NAME,CUDA LIBRARIES,BACKEND) leaves it unpacked in CROSS_PROGRAMS/obj too.
CROSS_PROGRAMS = $(CROSS_BUILD)$(CROSS:cross%=%)
cross_bundle = tests/gpu/make-bundle --aarch64 $(SYSROOT) $(2) $(CROSS_PROGRAMS) $(3) \
	$(BUILD)/coppice-$(VERSION)-$(1).tar.gz $(BUNDLED_NAMES)

# $(call board_package,NAME,CUDA LIBRARIES,BACKEND,THE BOARD'S PACKAGES OF THOSE LIBRARIES)
define board_package
$(call cross_bundle,$(1),$(2),$(3))
rm -rf $(BUILD)/obj/deb-$(1)
+$(MAKE) install-docs DESTDIR=$(BUILD)/obj/deb-$(1)/debian/coppice PREFIX=/usr
scripts/make-deb $(BUILD)/obj/deb-$(1) $(VERSION)+$(1) $(BUILD) \
	$(CROSS_PROGRAMS)/obj/coppice-$(VERSION)-$(1) '$(4)'
endef

packages: package-jetpack6 package-jetpack7

# The manual is made with it, and the two must not build it at once.
package-jetpack6 package-jetpack7: $(BUILD)/bin/coppice

JETPACK6_CUDA = libcublas-12-6, cuda-cudart-12-6
JETPACK7_CUDA = libcublas-13-0 | libcublas-13-2

package-jetpack6: $(CROSS) cross-jetpack6
	$(call board_package,jetpack6,$(JETPACK6_CUDA_LIBRARIES),$(JETPACK6_CUDA_LIBRARY),$(JETPACK6_CUDA))

package-jetpack7: $(CROSS) cross-cuda
	$(call board_package,jetpack7,$(CROSS_CUDA_LIBRARIES),$(CROSS_CUDA_LIBRARY),$(JETPACK7_CUDA))

ifeq ($(BOARD),thor)
dist: $(CROSS) cross-cuda
	$(call cross_bundle,thor,$(CROSS_CUDA_LIBRARIES),$(CROSS_CUDA_LIBRARY))
else
dist: $(if $(BOARD),,$(CUDA_LIBRARY) $(BUNDLED_PROGRAMS))
	$(if $(BOARD),$(error BOARD may only be thor. For an Orin, run `make package-jetpack6`))
	tests/gpu/make-bundle $(BUILD) $(CUDA_LIBRARY) $(BUILD)/coppice-$(VERSION)-$(shell uname -m).tar.gz \
		$(BUNDLED_NAMES)
endif

e2e-programs: $(BUILD)/tests/check-serving $(BUILD)/gpu-check
