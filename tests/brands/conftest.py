import json
import shutil
import sys
from pathlib import Path

import pytest

from guestinit import brands
from guestinit.config import Config
from tests.standins import zone


class PaperGuest:
    """A zone's system files and native programs in a folder. Nothing is ever mounted."""

    def __init__(self, name, root):
        self.name, self.root = name, root
        self.write(zone.CALLS, "")
        for path, script in zone.scripts(name, root, sys.executable).items():
            self.write(path, script).chmod(0o755)
        (root / zone.SOCKETS[name]).parent.mkdir()
        self.write("etc/mnttab", zone.SYSTEM_MOUNTS)
        if name == "smartos":
            # Both systems' ps take the same POSIX options.
            (root / "usr/bin/ps").symlink_to(shutil.which("ps"))
        else:
            self.write("proc/sys/kernel/random/boot_id", "first-boot\n")
            self.write("proc/uptime", "5.00 4.00\n")
            self.write("proc/self/mountinfo", "15 0 203:0 / / rw - zfs /dev/zfsds0 rw\n")
        config = Config(brand=name, run_dir=root / "run/guestinit", state_dir=root / "state")
        self.brand = brands.load(config, root)

    def write(self, path, text):
        path = Path(self.root, path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def read(self, path):
        return (self.root / path).read_bytes().decode()

    def faults(self, **faults):
        self.write("faults.json", json.dumps(faults))

    def calls(self):
        return self.read(zone.CALLS).splitlines()


def paper_guest(name, root):
    guest = PaperGuest(name, root)
    yield guest
    assert not [call for call in guest.calls() if call.startswith("MISUSE")]


@pytest.fixture(params=list(zone.PROGRAMS))
def any_zone(request, tmp_path):
    yield from paper_guest(request.param, tmp_path)


@pytest.fixture
def lx(tmp_path):
    yield from paper_guest("lx", tmp_path)


@pytest.fixture
def smartos(tmp_path):
    yield from paper_guest("smartos", tmp_path)
