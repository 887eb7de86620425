# Packages and images. See docs/packages.md and docs/images.md.

# What is built is a commit, and not the work tree.
COMMIT = HEAD
VERSION := $(shell git show $(COMMIT):guestinit/__init__.py 2>/dev/null \
	| sed -n 's/^__version__ = "\(.*\)"/\1/p')
DIST = dist
BUILD = build/packaging

WHEEL = $(DIST)/guestinit-$(VERSION)-py3-none-any.whl
SDIST = $(DIST)/guestinit-$(VERSION).tar.gz
DEB = $(DIST)/guestinit_$(VERSION)_all.deb
BUNDLE = $(DIST)/guestinit-$(VERSION)-bundle.tar.gz
RPM = $(DIST)/guestinit-$(VERSION)-1.noarch.rpm

# `needs` installs Debian packages, by way of the Makefile's own target.
needs = @$(MAKE) --no-print-directory packages APT_PACKAGES="$(1)"
build = SOURCE_DATE_EPOCH=$$(git log -1 --format=%ct $(COMMIT)) VERSION=$(VERSION) \
	COMMIT=$(COMMIT) TOOLS=$(abspath $(BUILD)/tools) packaging/build.sh

.PHONY: wheel sdist deb bundle rpm always

wheel: $(WHEEL)
sdist: $(SDIST)
deb: $(DEB)
bundle: $(BUNDLE)
rpm: $(RPM)

# Touched only when the commit is another.
$(BUILD)/commit: always
	@mkdir -p $(BUILD) $(DIST)
	@commit=$$(git rev-parse --verify $(COMMIT)) \
		&& { [ "$$commit" = "$$(cat $@ 2>/dev/null)" ] || echo $$commit >$@; }

$(BUILD)/tools/installed: packaging/build.lock
	$(call needs,python3-venv)
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-deps --require-hashes -r $<
	touch $@

$(WHEEL): $(BUILD)/commit $(BUILD)/tools/installed packaging/build.sh
	$(build) wheel $@

$(SDIST): $(WHEEL)
	$(build) sdist $@ $<

$(DEB): $(SDIST) $(wildcard packaging/debian/*)
	$(call needs,debhelper dh-python pybuild-plugin-pyproject python3-setuptools python3-wheel \
		python3-click-man python3-cachetools python3-dnspython python3-tenacity lintian)
	$(build) deb $@ $<

$(BUNDLE): $(WHEEL) packaging/bundle.lock $(wildcard packaging/bundle/*)
	$(build) bundle $@ $<

$(RPM): $(BUNDLE) $(wildcard packaging/rpm/*)
	$(call needs,rpm rpmlint)
	$(build) rpm $@ $<
