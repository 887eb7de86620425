"""The `lab` fixture. One guest serves many tests, and is reset between them."""

import contextlib
import re
import warnings

import pytest
from _pytest.runner import runtestprotocol

from tests.lab.image import ensure_image
from tests.lab.lab import Lab
from tests.lab.machine import host_lock, newest_console, share_of_processors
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

    def clean_lab(self, processors=2):
        if self.failure:
            raise self.failure
        if self.lab and not self.lab.spoiled and self.lab.machine.processors >= processors:
            try:
                self.lab.reset()
                return self.lab
            except (LabError, TimeoutError) as error:
                say(f"booting a new guest, as the reset failed: {error}")
        self.discard()
        self.lab = Lab(self.image, processors)
        return self.lab

    def has_locked_up(self):
        console = newest_console()
        return bool(console) and bool(re.search(b"soft lockup|int3: ", console.read_bytes()))

    def discard(self):
        if self.lab:
            self.lab.close()
        self.lab = None

    def close(self):
        self.discard()
        self.held.close()


KEEPER = pytest.StashKey[Keeper]()


class AfterALockup:
    """Runs a test once more, on a new guest, if the guest's kernel locked up under it."""

    def pytest_runtest_protocol(self, item, nextitem):
        if "lab" not in item.fixturenames:
            return None
        keeper = item.config.stash[KEEPER]
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        reports = runtestprotocol(item, log=False, nextitem=nextitem)
        failed = [report for report in reports if report.failed]
        if failed and not any(r.is_assertion for r in failed) and keeper.has_locked_up():
            message = f"the guest's kernel locked up, so {item.name} runs again: {newest_console()}"
            warnings.warn(message, stacklevel=1)
            keeper.discard()
            reports = runtestprotocol(item, log=False, nextitem=nextitem)
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True


def pytest_configure(config):
    config.addinivalue_line("markers", "lab: runs in the lab's guest; set by the `lab` fixture")
    config.addinivalue_line("markers", "reboots: loses the guest's spare servers, so it runs last")
    config.addinivalue_line("markers", "parallel: needs a guest with two processors")
    config.addinivalue_line("markers", "slow: left to `make test-slow`, to keep `make test` short")
    config.addinivalue_line("markers", "core: also run on other kernels, by `make test-kernels`")
    config.stash[KEEPER] = Keeper()
    config.pluginmanager.register(AfterALockup())


def pytest_sessionfinish(session):
    session.config.stash[KEEPER].close()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "lab" in item.fixturenames:
            item.add_marker("lab")
    # Last, so that nobody waits for the lock while host tests run.
    last = ("lab", "parallel", "reboots")
    items.sort(key=lambda item: [bool(item.get_closest_marker(name)) for name in last])


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Waits for the lock and builds the image before the test's timeout starts."""
    if "lab" in item.fixturenames:
        item.config.stash[KEEPER].prepare()
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    report.is_assertion = bool(call.excinfo and call.excinfo.errisinstance(AssertionError))
    lab = item.config.stash[KEEPER].lab
    if report.failed and lab and "lab" in item.fixturenames:
        report.sections.append(("guest's console", str(lab.machine.console_log)))
        with contextlib.suppress(LabError, TimeoutError):
            report.sections += lab.evidence().items()
    return report


@pytest.fixture
def lab(request):
    processors = 2 if request.node.get_closest_marker("parallel") else share_of_processors()
    lab = request.config.stash[KEEPER].clean_lab(processors)
    request.node.user_properties.append(("kernel", lab.read("/proc/sys/kernel/osrelease").strip()))
    return lab
