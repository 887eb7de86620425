"""NFS locks in an LX zone, which fail until the kernel has started lx_lockd.

It does that after a mount by Linux's mount.nfs, and not after one by the native program, which the
platform and guestinit use. So one export is mounted that way too, for a moment.
"""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Optional

from guestinit.errors import GuestinitError
from guestinit.linux import holders, machine
from guestinit.model import Check, Mount, nfs_source
from guestinit.runtime import child

_TIMEOUT = 15


def helper(root: Path) -> Optional[str]:
    folders = (root / folder for folder in ("usr/local/sbin", "usr/sbin", "sbin"))
    return shutil.which("mount.nfs", path=":".join(map(str, folders)))


def is_running(root: Path) -> bool:
    processes = holders.processes(root / "proc").values()
    return any(machine.read(Path(process, "comm")) == "lx_lockd" for process in processes)


def start(program: str, mount: Mount, scratch: Path, unmount: Callable[[], None]) -> None:
    unmount()  # after a kill
    scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
    options = f"ro,nosuid,nodev,noexec,retry=0,vers={mount.version},port={mount.port}"
    argv = [program, nfs_source(mount.address, mount.export), str(scratch), "-n", "-o", options]
    try:
        result = child.run(argv, _TIMEOUT, "starting lx_lockd")
    finally:
        unmount()
    if result.status:
        raise GuestinitError(f"NFS locks will fail, since lx_lockd did not start: {result.output}")


def check(root: Path, is_needed: bool) -> Check:
    if is_running(root):
        return Check("lock manager", True, "lx_lockd is running")
    if not is_needed:
        return Check("lock manager", True, "no mount needs it")
    fix = "start rpcbind, then restart guestinit"
    if not helper(root):
        fix = "install nfs-common (Debian, Ubuntu) or nfs-utils, then restart guestinit"
    return Check("lock manager", True, "lx_lockd is not running, so NFS locks fail", fix, True)
