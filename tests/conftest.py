"""What holds for every test: the host is out of reach, and property tests are seeded."""

import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.guard import host_guard

pytest_plugins = ["tests.lab.plugin"]

SAFE_CONFIG = """
state_dir = "state"
run_dir = "run"

[metadata]
transport = "none"

[dns]
nameservers = ["127.0.0.1:9"]
hosts_file = "/dev/null"
resolv_conf = "/dev/null"
"""

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=100,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("markers", "downloads: may reach the package index")
    config.addinivalue_line("markers", "endurance: takes minutes, so `make test-oldest` omits it")
    folder = tempfile.TemporaryDirectory(prefix="guestinit-tests-")
    config.add_cleanup(folder.cleanup)
    path = Path(folder.name, "config.toml")
    path.write_text(SAFE_CONFIG)
    os.environ["GUESTINIT_CONFIG"] = str(path)

    search_path = [os.path.dirname(host_guard.__file__), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    host_guard.install()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Not a fixture, so that it covers the test's fixtures of every scope."""
    with pytest.MonkeyPatch.context() as patch:
        if item.get_closest_marker("downloads"):
            patch.setenv(host_guard.MAY_DOWNLOAD, "1")
        return (yield)
