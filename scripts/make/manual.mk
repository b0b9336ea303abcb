# make manual   man pages, and completions for bash, zsh and fish, in build/share
#
# They are made by running the program, so a cross build takes them from the host's.

.PHONY: manual install-manual uninstall-manual

INSTALL_SHARE = $(DESTDIR)$(PREFIX)/share
# Debian's zsh looks in one folder under /usr, and in another under /usr/local.
ZSH_FOLDER = zsh/$(if $(filter /usr,$(PREFIX)),vendor-completions,site-functions)

# $(call write_manual,FOLDER)
write_manual = umask 022 && python3 scripts/make_manual.py $< "$(1)" $(ZSH_FOLDER)

manual: $(BUILD)/bin/coppice
	$(call write_manual,$(BUILD)/share)

install-docs: install-manual
install-manual: $(BUILD)/bin/coppice
	$(call write_manual,$(INSTALL_SHARE))

uninstall: uninstall-manual
uninstall-manual:
	rm -f "$(INSTALL_SHARE)"/man/man1/coppice.1.gz "$(INSTALL_SHARE)"/man/man1/coppice-*.1.gz \
		"$(INSTALL_SHARE)"/bash-completion/completions/coppice \
		"$(INSTALL_SHARE)"/$(ZSH_FOLDER)/_coppice \
		"$(INSTALL_SHARE)"/fish/vendor_completions.d/coppice.fish
