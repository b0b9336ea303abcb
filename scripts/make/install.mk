# make install     under PREFIX (/usr/local), staged in DESTDIR if that is set
# make uninstall
# make deb         a package with a systemd unit, for the distribution that it is built on

.PHONY: install install-docs uninstall deb

PREFIX ?= /usr/local

# The programs find each other and the CUDA backend from their real place, so that keeps the
# build's layout, and PREFIX/bin gets links.
INSTALL_HOME = $(DESTDIR)$(PREFIX)/lib/coppice
INSTALL_BIN = $(DESTDIR)$(PREFIX)/bin
INSTALL_DOCS = $(DESTDIR)$(PREFIX)/share/doc/coppice
INSTALLED_PROGRAMS := $(PROGRAMS) $(BUILD)/bin/coppice-check
# sudo may take nvcc off PATH, which is no reason to leave out a backend that has been built.
INSTALLED_BACKEND := $(strip $(if $(NVCC),$(CUDA_LIBRARY),\
	$(if $(filter file,$(origin NVCC)),$(wildcard $(CUDA_LIBRARY)))))

install: install-docs $(INSTALLED_PROGRAMS) $(if $(NVCC),$(CUDA_LIBRARY))
	umask 022 && mkdir -p "$(INSTALL_BIN)"
	install -D -t "$(INSTALL_HOME)/bin" $(INSTALLED_PROGRAMS)
	ln -sfr -t "$(INSTALL_BIN)" $(PROGRAMS:$(BUILD)/%="$(INSTALL_HOME)/%")
	rm -f "$(INSTALL_HOME)/lib/$(notdir $(CUDA_LIBRARY))"
	$(if $(INSTALLED_BACKEND),install -D -m 644 -t "$(INSTALL_HOME)/lib" $(INSTALLED_BACKEND),\
		@echo "Installed without the CUDA backend.")

# What is the same for every architecture, and so goes into `make packages` too.
install-docs:
	install -D -m 644 -t "$(INSTALL_DOCS)" README.md
	install -D -m 644 -t "$(INSTALL_DOCS)/docs" docs/*.md
	install -D -m 644 -t "$(INSTALL_DOCS)/docs/reference" docs/reference/*.md

uninstall:
	rm -f $(PROGRAMS:$(BUILD)/bin/%="$(INSTALL_BIN)/%")
	rm -rf "$(INSTALL_HOME)" "$(INSTALL_DOCS)"

DEB_DIR ?= $(BUILD)

deb: $(INSTALLED_PROGRAMS) $(if $(NVCC),$(CUDA_LIBRARY))
	rm -rf "$(DEB_DIR)/obj/deb"
	$(MAKE) install DESTDIR="$(DEB_DIR)/obj/deb/debian/coppice" PREFIX=/usr
	scripts/make-deb "$(DEB_DIR)/obj/deb" $(VERSION) "$(DEB_DIR)"
