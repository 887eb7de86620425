"""Which Linux guest this is, and which of its boots."""

import os
import re
import zlib
from pathlib import Path
from typing import NamedTuple

from guestinit.model import Machine
from guestinit.runtime.store import Store, read_text

_FILE = "machine.json"


class _Noted(NamedTuple):
    identity: str


def identify(root: Path, run_dir: Path) -> Machine:
    """A captured image keeps its machine-id, but not its DMI UUID.

    Only root may read that, so root leaves a digest of it for `status` to find.
    """
    boot = read_text(root / "proc/sys/kernel/random/boot_id")
    store = Store(run_dir, boot)
    noted = store.read(_FILE, _Noted)
    uuid = read_text(root / "sys/class/dmi/id/product_uuid")
    if noted and not uuid:
        return Machine(noted.identity, boot)
    # Not hashlib, which would load OpenSSL into every guest's daemon.
    source = (uuid or read_text(root / "etc/machine-id")).encode()
    identity = f"{zlib.crc32(source):08x}{zlib.crc32(source[::-1]):08x}"
    if uuid:
        store.write(_FILE, _Noted(identity))
    return Machine(identity, boot)


def kernel_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
