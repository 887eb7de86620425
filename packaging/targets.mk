# Packages and images. See docs/packages.md.

# What is built is a commit, and not the work tree.
COMMIT = HEAD
VERSION := $(shell git show $(COMMIT):guestinit/__init__.py 2>/dev/null \
	| sed -n 's/^__version__ = "\(.*\)"/\1/p')
DIST = dist
BUILD = build/packaging

WHEEL = $(DIST)/guestinit-$(VERSION)-py3-none-any.whl
SDIST = $(DIST)/guestinit-$(VERSION).tar.gz
DEB = $(DIST)/guestinit_$(VERSION)_all.deb
BUNDLED_DEB = $(DIST)/guestinit-$(VERSION)-bundled.deb
BUNDLE = $(DIST)/guestinit-$(VERSION)-bundle.tar.gz
RPM = $(DIST)/guestinit-$(VERSION)-1.noarch.rpm
KVM = $(DIST)/guestinit-$(VERSION)-kvm
LX = $(DIST)/guestinit-$(VERSION)-lx

# `needs` installs Debian packages, by way of the Makefile's own target.
needs = @$(MAKE) --no-print-directory packages APT_PACKAGES="$(1)"
build = SOURCE_DATE_EPOCH=$$(git log -1 --format=%ct $(COMMIT)) VERSION=$(VERSION) \
	COMMIT=$(COMMIT) TOOLS=$(abspath $(BUILD)/tools) packaging/build.sh
as_root = $(if $(SUDO),$(SUDO) --preserve-env=HOME$(comma)http_proxy$(comma)GUESTINIT_LAB_CACHE)
comma = ,

.PHONY: wheel sdist deb deb-bundled bundle rpm scripts image-kvm image-lx always
.PHONY: test-images test-deb test-debians test-oldest test-versions

wheel: $(WHEEL)
sdist: $(SDIST)
deb: $(DEB)
deb-bundled: $(BUNDLED_DEB)
bundle: $(BUNDLE)
rpm: $(RPM)
image-kvm: $(KVM).raw $(DIST)/install-image.sh
image-lx: $(LX).tar.gz $(DIST)/install-image.sh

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

$(BUNDLED_DEB): $(BUNDLE) $(wildcard packaging/debian/*)
	$(call needs,debhelper dh-python lintian)
	$(build) bundled_deb $@ $<

$(RPM): $(BUNDLE) $(wildcard packaging/rpm/*)
	$(call needs,rpm rpmlint)
	$(build) rpm $@ $<

# By way of the environment, since a URL may hold anything.
scripts: export BUNDLE_URL = $(value URL)
scripts: $(if $(SHA256),,$(BUNDLE))
	@mkdir -p $(DIST)
	@python3 images/scripts.py $(DIST) "$$BUNDLE_URL" \
		"$(or $(SHA256),$$(sha256sum <$(BUNDLE) | cut -c-64))"

$(KVM).raw: $(DEB) images/build.sh images/root.sh images/manifest.py $(shell find images/kvm)
	$(call needs,mmdebstrap debian-archive-keyring e2fsprogs dosfstools mtools fdisk)
	$(as_root) images/build.sh kvm $< $@
	python3 images/manifest.py kvm $(VERSION) $@ >$(KVM).json

$(LX).tar.gz: $(DEB) images/build.sh images/root.sh images/manifest.py $(shell find images/lx*)
	$(call needs,mmdebstrap debian-archive-keyring)
	$(as_root) images/build.sh lx $< $@
	python3 images/manifest.py lx $(VERSION) $@ >$(LX).json

$(DIST)/install-image.sh: images/install-image.sh
	cp $< $@

# The library with which imgadm checks a manifest.
$(BUILD)/node_modules/imgmanifest:
	$(if $(shell command -v npm),,$(call needs,npm))
	npm install --silent --ignore-scripts --no-save --prefix $(BUILD) imgmanifest@3.2.1

# Release 0.2.0's deb, as its own Makefile built it.
$(BUILD)/released.deb:
	rm -rf $(BUILD)/released
	git clone --quiet --no-checkout . $(BUILD)/released
	git -C $(BUILD)/released checkout --quiet de17204
	$(MAKE) -C $(BUILD)/released deb
	cp $(BUILD)/released/dist/*.deb $@

test-images: $(BUILD)/released.deb
test-images: setup sdist deb deb-bundled bundle rpm image-kvm image-lx
test-images: $(BUILD)/node_modules/imgmanifest
	$(call needs,ovmf)
	$(as_root) env GUESTINIT_TEST_IMAGES=$(COMMIT) \
		$(BIN)/pytest tests/images -v --durations=10 $(ARGS)

test-deb: setup deb
	$(as_root) env GUESTINIT_TEST_IMAGES=$(COMMIT) \
		$(BIN)/pytest tests/images/test_packages.py -k test_the_deb

test-debians: setup deb deb-bundled
	for suite in bullseye bookworm trixie; do \
		GUESTINIT_LAB_SUITE=$$suite $(BIN)/pytest -v tests/lab/test_quick_start.py || exit; \
	done

test-oldest: setup $(SDIST)
	$(BIN)/python packaging/matrix.py --oldest $(SDIST) $(BUILD)/matrix $(ARGS)

test-versions: setup $(SDIST)
	$(BIN)/python packaging/matrix.py $(SDIST) $(BUILD)/matrix $(ARGS)
