"""The `lab` fixture. One guest serves many tests, and is reset between them."""

import contextlib

import pytest

from tests.lab.image import ensure_image
from tests.lab.lab import Lab
from tests.lab.machine import host_lock
from tests.lab.waiting import LabError, say


class Keeper:
    """Holds the host's lock and the guest, from the first lab test to the end of the run."""

    def __init__(self):
        self.held = contextlib.ExitStack()
        self.image = self.lab = self.failure = None

    def prepare(self):
        try:
            if not self.image and not self.failure:
                self.held.enter_context(host_lock())
                self.image = ensure_image()
        except LabError as error:
            self.failure = error

    def clean_lab(self):
        if self.failure:
            raise self.failure
        if self.lab and not self.lab.spoiled:
            try:
                self.lab.reset()
                return self.lab
            except (LabError, TimeoutError) as error:
                say(f"booting a new guest, as the reset failed: {error}")
        self.discard()
        self.lab = Lab(self.image)
        return self.lab

    def discard(self):
        if self.lab:
            self.lab.close()
        self.lab = None

    def close(self):
        self.discard()
        self.held.close()


KEEPER = pytest.StashKey[Keeper]()


def pytest_configure(config):
    config.addinivalue_line("markers", "lab: runs in the lab's guest; set by the `lab` fixture")
    config.addinivalue_line("markers", "reboots: loses the guest's spare servers, so it runs last")
    config.addinivalue_line("markers", "slow: left to `make test-slow`, to keep `make test` short")
    config.stash[KEEPER] = Keeper()


def pytest_sessionfinish(session):
    session.config.stash[KEEPER].close()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "lab" in item.fixturenames:
            item.add_marker("lab")
    # Last, so that nobody waits for the lock while host tests run.
    items.sort(key=lambda item: [bool(item.get_closest_marker(m)) for m in ("lab", "reboots")])


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Waits for the lock and builds the image before the test's timeout starts."""
    if "lab" in item.fixturenames:
        item.config.stash[KEEPER].prepare()
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    lab = item.config.stash[KEEPER].lab
    if report.failed and lab and "lab" in item.fixturenames:
        report.sections.append(("guest's console", str(lab.machine.console_log)))
        with contextlib.suppress(LabError, TimeoutError):
            report.sections += lab.evidence().items()
    return report


@pytest.fixture
def lab(request):
    return request.config.stash[KEEPER].clean_lab()
