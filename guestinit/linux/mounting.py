"""Mounting and unmounting NFS on Linux."""

import errno
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Optional

from guestinit.errors import BusyError, GuestinitError
from guestinit.inputs.options import describe_unknown, is_known, split
from guestinit.linux import libc, mountinfo
from guestinit.model import Check, Mount, Offer, Volume, is_address, nfs_source
from guestinit.nfs import server
from guestinit.runtime import child, folders, jobs, names, programs
from guestinit.runtime.store import read_text

MOUNT_TIMEOUT = 25
_UNMOUNT_TIMEOUT = 10
FORCE_FOR = 5
PROGRAM_FIX = "install nfs-common (Debian, Ubuntu) or nfs-utils"
_KERNEL_FIX = "install the kernel's nfs, nfsv3 and nfsv4 modules"


def checks(root: Path) -> list[Check]:
    """Whether this guest can mount NFS at all."""
    found = program()
    modules = root / "lib/modules" / os.uname().release / "kernel/fs/nfs"
    has_client = "nfs" in read_text(root / "proc/filesystems").split() or modules.is_dir()
    client = "the kernel has one" if has_client else "this kernel has no NFS client"
    return [
        Check("mount.nfs", bool(found), found or "mount.nfs is missing", PROGRAM_FIX),
        Check("NFS client", has_client, client, _KERNEL_FIX),
    ]


def program(root: Path = Path("/")) -> Optional[str]:
    return programs.find("mount.nfs", root)


def options(volume: Volume, offer: Offer) -> list[str]:
    """The volume's own options, and for those it leaves out, what this server needs."""
    chosen = [volume.mode, *volume.options, *volume.defaults]

    def default(option: str, *rivals: str) -> None:
        if all(volume.option(name) is None for name in (option.partition("=")[0], *rivals)):
            chosen.append(option)

    if offer.is_checked:  # plain `vers=4` lets mount.nfs find the highest minor version
        default(f"vers={offer.version}")
    if not offer.locks:
        default("nolock", "lock")
    if offer.mountd_port:
        default(f"mountport={offer.mountd_port}")
        default(f"port={volume.port}")
    # One attempt: retrying is the agent's job.
    return [*chosen, "retry=0"]


def mount(volume: Volume, address: str, offer: Offer, staging: Path) -> None:
    """mount.nfs takes a path, in which a user who owns a folder on the way could put a symlink.
    Such a volume is mounted in `staging`, and from there on its folder's descriptor."""
    path, task = volume.mountpoint, f"mounting {volume.mountpoint}"
    if child.call(task, MOUNT_TIMEOUT, folders.is_roots, path):
        return mount_on(path, volume, address, offer)
    source, chosen = _request(volume, address, offer)
    if offer.locks and (offer.version == 3 or not offer.is_checked) and "nolock" not in chosen:
        with suppress(GuestinitError):  # or mount.nfs would, and it would keep the namespace alive
            child.run(["start-statd"], MOUNT_TIMEOUT, task)
    caller = os.path.realpath("/proc/thread-self")
    unseen = partial(_mount_unseen, source, path, ",".join(chosen), staging, caller)
    if not jobs.submit(unseen).result():
        with staged(source, ",".join(chosen), staging) as stage:
            child.call(task, MOUNT_TIMEOUT, libc.bind, stage, path)
    return None


def mount_on(path: str, volume: Volume, address: str, offer: Offer) -> None:
    source, chosen = _request(volume, address, offer)
    _mount_nfs(source, path, ",".join(chosen), f"mounting {volume.mountpoint}")


def _request(volume: Volume, address: str, offer: Offer) -> tuple[str, list[str]]:
    """The source and the options."""
    chosen = options(volume, offer)
    if offer.mountd_port and volume.option("proto") is None:  # there is no portmapper to say so
        chosen.append("proto=tcp6" if ":" in address else "proto=tcp")
    return nfs_source(_host(volume, address, offer), volume.export), chosen


def _mount_unseen(source: str, path: str, listed: str, staging: Path, caller: str) -> bool:
    """For a thread of its own, whose namespace ends with it or with a kill. So nobody who clears
    out /run can reach the volume there. False if the kernel does not allow it."""
    try:
        libc.hide_mounts()
    except OSError:
        return False
    with staged(source, listed, staging) as stage:
        child.call(f"mounting {path}", MOUNT_TIMEOUT, libc.bind_for, caller, stage, path)
    return True


def _host(volume: Volume, address: str, offer: Offer) -> str:
    """Kerberos and TLS know a server by its name. Otherwise it is the address that we checked."""
    if is_address(volume.host) or (offer.is_checked and not volume.security.needs_handshake):
        return address
    with suppress(GuestinitError):
        if address in names.resolve(volume.host):
            return volume.host
    return address


@contextmanager
def staged(source: str, listed: str, staging: Path, root: Path = Path("/")) -> Iterator[str]:
    """A mount that lasts for a moment, in a folder of root's own."""
    stage = make_stage(staging)
    try:
        _mount_nfs(source, stage, listed, f"mounting {source}", root)
        yield stage
    finally:
        _remove_stage(stage)


def make_stage(staging: Path) -> str:
    staging.mkdir(mode=0o700, parents=True, exist_ok=True)
    return tempfile.mkdtemp(prefix=f"{os.getpid()}-", dir=staging)


def clear(staging: Path, mounts: Sequence[Mount]) -> None:
    """Removes what an agent that was killed has left there."""
    for stage in (Path(mount.mountpoint) for mount in mounts):
        if stage.parent == staging and not stage.name.startswith(f"{os.getpid()}-"):
            _remove_stage(str(stage))


def unmount(mountpoint: str, flags: int, timeout: float = _UNMOUNT_TIMEOUT) -> None:
    task = f"{'forcibly ' if flags & libc.MNT_FORCE else ''}unmounting {mountpoint}"
    try:
        child.call(task, timeout, libc.unmount, mountpoint, flags)
    except OSError as error:
        if error.errno == errno.EBUSY:
            raise BusyError(f"{mountpoint} is in use") from error
        raise GuestinitError(f"cannot unmount {mountpoint}: {error.strerror}") from error


def force_off(mountpoint: str) -> None:
    """Forcing fails only the calls that are under way. A holder makes more as it closes its files,
    and nothing could fail those once the mount is detached."""
    flags, deadline = libc.MNT_FORCE | libc.UMOUNT_NOFOLLOW, time.monotonic() + FORCE_FOR
    while time.monotonic() < deadline:
        with suppress(BusyError):
            return unmount(mountpoint, flags)
        time.sleep(0.1)
    return unmount(mountpoint, flags | libc.MNT_DETACH)


def _mount_nfs(source: str, path: str, listed: str, task: str, root: Path = Path("/")) -> None:
    if (mount_nfs := program(root)) is None:
        raise GuestinitError(f"mount.nfs is missing: {PROGRAM_FIX}")
    argv = [mount_nfs, source, path, "-n", "-o", listed]
    # A version 4 mount takes some thirty round trips, which tells on a long link.
    round_trip = server.round_trips.get(mountinfo.split_source(source)[0], 0)
    result = child.run(argv, MOUNT_TIMEOUT * round(1 + 2 * round_trip), task, libc.die_with_parent)
    if result.status and "No such device" in result.output:
        raise GuestinitError(f"this kernel has no NFS client: {_KERNEL_FIX}")
    if result.status:
        said = result.output.splitlines()
        if "incorrect mount option" in result.output:  # which it does not name
            unknown = (word for word in split(listed) if not is_known(word) and word != "retry=0")
            said += map(describe_unknown, unknown)
        raise GuestinitError("; ".join(said) or "mount.nfs failed")


def _remove_stage(stage: str) -> None:
    with suppress(GuestinitError):
        unmount(stage, 0)
    os.rmdir(stage)
