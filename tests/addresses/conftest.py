import contextlib
import importlib.metadata
import os
import shutil
import sys
from pathlib import Path

import pytest

DEBIAN_PACKAGES = Path("/usr/lib/python3/dist-packages")


@pytest.fixture
def switch(monkeypatch):
    if sys.platform != "linux" or os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("needs Linux, root and iproute2")
    from guestinit.addresses.linux import neighbours
    from tests.addresses.namespaces import Switch

    # Across a veth pair, the answer is there by the time the probe has been sent.
    monkeypatch.setattr(neighbours, "PROBE_GAP", 0.03)
    with contextlib.ExitStack() as cleanup:
        try:
            made = Switch(cleanup)
        except PermissionError:
            pytest.skip("may not make network namespaces")
        yield made


@pytest.fixture
def guest(switch):
    return switch.host("192.0.2.50/24", "2001:db8::50/64")


@pytest.fixture
def peer(switch):
    return switch.host("192.0.2.1/24", "2001:db8::1/64")


@pytest.fixture(params=["installed", "0.7"])
def each_pyroute2(request, tmp_path, monkeypatch):
    """The worker takes this process's module path, so a folder in front of it picks the version."""
    if request.param == "installed":
        return importlib.metadata.version("pyroute2")
    found = importlib.metadata.distributions(name="pyroute2", path=[str(DEBIAN_PACKAGES)])
    version = next((d.version for d in found if d.version.startswith("0.7")), None)
    if version is None:
        pytest.skip("needs pyroute2 0.7, as in Debian's python3-pyroute2")
    for name in ("pyroute2", f"pyroute2-{version}.dist-info"):
        (tmp_path / name).symlink_to(DEBIAN_PACKAGES / name)
    monkeypatch.syspath_prepend(tmp_path)
    return version
