"""Which Linux guest this is, and which of its boots."""

import zlib
from pathlib import Path

from guestinit.model import Machine
from guestinit.runtime.store import Store

_FILE = "machine.json"


def read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def identify(root: Path, run_dir: Path) -> Machine:
    """A captured image keeps its machine-id, but not its DMI UUID.

    Only root may read that, so root leaves a digest of it for `status` to find.
    """
    boot = read(root / "proc/sys/kernel/random/boot_id")
    store = Store(run_dir, boot, durable=False)
    noted = store.read(_FILE, lambda document: str(document["identity"]))
    uuid = read(root / "sys/class/dmi/id/product_uuid")
    if noted and not uuid:
        return Machine(noted, boot)
    # Not hashlib, which would load OpenSSL into every guest's daemon.
    source = (uuid or read(root / "etc/machine-id")).encode()
    identity = f"{zlib.crc32(source):08x}{zlib.crc32(source[::-1]):08x}"
    if uuid and noted != identity:
        store.write(_FILE, {"identity": identity}, public=True)
    return Machine(identity, boot)
