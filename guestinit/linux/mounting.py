"""Mounting and unmounting NFS on Linux."""

import errno
import os
import shutil
from pathlib import Path
from typing import Optional

from guestinit.errors import BusyError, GuestinitError
from guestinit.linux import libc, machine
from guestinit.model import Check, Offer, Volume, nfs_source
from guestinit.runtime import child

_MOUNT_TIMEOUT = 25
_UNMOUNT_TIMEOUT = 10
_PROGRAM_FIX = "install nfs-common (Debian, Ubuntu) or nfs-utils"
_KERNEL_FIX = "install the kernel's nfs, nfsv3 and nfsv4 modules"


def checks(root: Path) -> list[Check]:
    """Whether this guest can mount NFS at all."""
    program = _program()
    modules = root / "lib/modules" / os.uname().release / "kernel/fs/nfs"
    has_client = "nfs" in machine.read(root / "proc/filesystems").split() or modules.is_dir()
    return [
        Check("mount.nfs", True, program)
        if program
        else Check("mount.nfs", False, "mount.nfs is missing", _PROGRAM_FIX),
        Check("NFS client", True, "the kernel has one")
        if has_client
        else Check("NFS client", False, "this kernel has no NFS client", _KERNEL_FIX),
    ]


def _program() -> Optional[str]:
    return shutil.which("mount.nfs", path=child.search_path())


def options(volume: Volume, address: str, offer: Offer) -> list[str]:
    """The volume's own options, and for those it leaves out, what this server needs."""
    chosen = [volume.mode, *volume.options]

    def default(option: str, *rivals: str) -> None:
        if all(volume.option(name) is None for name in (option.partition("=")[0], *rivals)):
            chosen.append(option)

    # Plain `vers=4` lets mount.nfs find the highest minor version.
    default(f"vers={offer.version}")
    default("proto=tcp6" if ":" in address else "proto=tcp")
    if not offer.locks:
        default("nolock", "lock")
    if offer.mountd_port:
        default(f"mountport={offer.mountd_port}")
        default(f"port={volume.port}")
    # One attempt: retrying is the agent's job.
    return [*chosen, "retry=0"]


def mount(volume: Volume, address: str, offer: Offer) -> None:
    mount_nfs = _program()
    if mount_nfs is None:
        raise GuestinitError(f"mount.nfs is missing: {_PROGRAM_FIX}")
    source, listed = nfs_source(address, volume.export), ",".join(options(volume, address, offer))
    argv = [mount_nfs, source, volume.mountpoint, "-n", "-o", listed]
    result = child.run(argv, _MOUNT_TIMEOUT, f"mounting {volume.mountpoint}", libc.die_with_parent)
    if result.status and "No such device" in result.output:
        raise GuestinitError(f"this kernel has no NFS client: {_KERNEL_FIX}")
    if result.status:
        raise GuestinitError("; ".join(result.output.splitlines()) or "mount.nfs failed")


def unmount(mountpoint: str, force: bool) -> None:
    flags = libc.MNT_FORCE | libc.MNT_DETACH if force else 0
    try:
        task = f"unmounting {mountpoint}"
        child.call(lambda: libc.unmount(mountpoint, flags), _UNMOUNT_TIMEOUT, task)
    except OSError as error:
        if error.errno == errno.EBUSY:
            raise BusyError(f"{mountpoint} is in use") from error
        raise GuestinitError(f"cannot unmount {mountpoint}: {error.strerror}") from error
