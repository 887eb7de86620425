# What the tests need from Debian or Ubuntu. The guest's packages are in tests/lab/build-image.sh.
APT_PACKAGES = \
	python3-venv git \
	qemu-system-x86 qemu-utils mmdebstrap debian-archive-keyring e2fsprogs \
	dnsmasq-base iproute2 jq nftables openssh-client procps \
	libxml2-utils man-db shellcheck systemd openssl zsh fish python3-pyroute2

BIN = .venv/bin
GUESTS = 2
SUDO = $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: test lint test-host test-lab test-slow test-kernels demo soak bench setup packages
.NOTPARALLEL:

# The image is built beside the steps that use one core and have no deadlines. The rest go one
# after another: beside two emulated guests, the other tests would starve.
test: setup
	$(BIN)/python -m tests.lab image & \
		$(MAKE) lint $(BIN)/promtool test-deb; status=$$?; wait $$! && exit $$status
	$(MAKE) test-host test-oldest test-lab

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-host: setup $(BIN)/promtool
	$(BIN)/python -m compileall -q guestinit
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest -m "not lab" --numprocesses 4 --dist worksteal $(ARGS)

test-lab: setup deb
	$(BIN)/python -m tests.lab image
	$(BIN)/pytest -m "lab and not slow" --numprocesses $(GUESTS) --maxschedchunk 1 \
		-v --instafail --durations=15 $(ARGS)

# These have the host to themselves.
test-slow test-kernels: export GUESTINIT_LAB_CPUS ?= 2

test-slow: setup
	$(BIN)/pytest -m slow -v --instafail --durations=15 $(ARGS)

test-kernels: setup
	$(BIN)/python -m tests.lab.kernels $(ARGS)

demo: setup
	$(BIN)/python -m tests.lab.demo

soak: setup
	$(BIN)/python -m tests.lab.soak $(ARGS)

bench: setup deb
	$(BIN)/python -m tests.bench $(ARGS)

setup: packages .venv/installed

packages:
	@command -v dpkg-query >/dev/null || { \
		echo "Not Debian or Ubuntu. Install the like of: $(APT_PACKAGES)"; exit 0; }; \
	missing=; \
	for package in $(APT_PACKAGES); do \
		dpkg-query -W -f '$${Status}' $$package 2>/dev/null | grep -q 'ok installed' \
			|| missing="$$missing $$package"; \
	done; \
	[ -z "$$missing" ] || { \
		echo "Installing:$$missing"; \
		$(SUDO) apt-get update -q; \
		$(SUDO) env DEBIAN_FRONTEND=noninteractive \
			apt-get install -qy --no-install-recommends $$missing; \
	} || { echo "Install these, then try again:$$missing" >&2; exit 1; }

.venv/installed: pyproject.toml | packages
	test -x $(BIN)/pip || python3 -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# Unpacked, not installed: its package would start a Prometheus server.
$(BIN)/promtool: | .venv/installed
	folder=$$(mktemp -d) && cd $$folder \
		&& { apt-cache show prometheus >/dev/null 2>&1 || $(SUDO) apt-get update -q; } \
		&& { apt-get download -q promtool 2>/dev/null || apt-get download -q prometheus; } \
		&& dpkg-deb --extract *.deb . && cp usr/bin/promtool "$(CURDIR)/$@" && rm -r $$folder

include packaging/targets.mk
