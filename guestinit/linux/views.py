"""Replaces a *view*, which is one mount of a file system in one mount namespace.

The new mount goes beneath the old, which is then taken off. So the directory is never bare, and
one mount is left for its owner to unmount. These functions change namespace, and are for a child.
"""

import errno
import fcntl
import os
import stat
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Optional

from guestinit.errors import GuestinitError
from guestinit.linux import holders, libc, mountinfo
from guestinit.linux.mountinfo import Line
from guestinit.model import is_beneath
from guestinit.runtime import folders

_OWNER_OF_NAMESPACE = 0xB701
_OPEN_AUTOFS, _AUTOFS_REQUEST = 0xC0189374, struct.Struct("=IIIiI4x")


class View(NamedTuple):
    process: str  # the folder in /proc of one that is in its namespace
    namespace: str  # as in a Mount, so "" for our own
    line: Line
    parent: Line
    holds: str = ""  # a mountpoint in it, or on top of it, that would go with it

    def __str__(self) -> str:
        where = f" in the namespace of process {Path(self.process).name}" if self.namespace else ""
        return self.line.mountpoint + where

    @property
    def within_parent(self) -> str:
        return self.line.mountpoint[len(self.parent.mountpoint.rstrip("/")) :].rstrip("/")

    @property
    def place(self) -> tuple[str, str]:
        """The directory that it covers. A mount and its copies in other namespaces share that."""
        return self.parent.device, _folder(self.parent).rstrip("/") + self.within_parent

    def within(self, export: str) -> Optional[str]:
        """Which part of that export it shows, if any: "" for the whole."""
        folder = _folder(self.line)
        is_part = folder == export or is_beneath(folder, export)
        return folder[len(export.rstrip("/")) :].rstrip("/") if is_part else None


def find(proc: Path, device: str) -> list[View]:
    """Not in another user namespace, where an option that was forced on a mount is locked, and
    would not be on its successor."""
    ours, users = (os.stat(f"{proc}/self/ns/{kind}").st_ino for kind in ("mnt", "user"))
    processes: dict[int, str] = {}
    for process in holders.processes(proc):
        with suppress(OSError):
            processes.setdefault(os.stat(f"{process}/ns/mnt").st_ino, process)
    visitor, found = _Visitor(), list[View]()
    for number, process in processes.items():
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            if visitor.enter(process, only_of=users):
                found += _views(process, "" if number == ours else str(number), device)
    return found


def first_busy(views: Sequence[View]) -> Optional[View]:
    """To mark a mount as expired fails if it is in use. The next visit takes the mark off, and
    one must come first, since to mark it twice would unmount it."""
    visitor = _Visitor()
    for view in views:
        try:
            visitor.enter(view.process)
            if _is_of(top := _open(view.line.mountpoint), view.line):
                os.close(top)
                libc.unmount(view.line.mountpoint, libc.MNT_EXPIRE | libc.UMOUNT_NOFOLLOW)
        except OSError as error:
            if error.errno == errno.EBUSY:
                return view
    return None


def replace(view: View, stage: str, part: str, address: str, fails_calls_for: float) -> None:
    """Puts in its place, with its options, that part of the mount from `address` on `stage`."""
    libc.hide_mounts()
    libc.set_flags(stage, view.line.flags)
    fresh, visitor, path = _open(stage + part), _Visitor(), view.line.mountpoint
    if stat.S_ISLNK(os.fstat(fresh).st_mode):
        raise GuestinitError(f"{part} is now a symlink")
    successor = libc.clone_mount(fresh)
    visitor.enter(view.process)
    old = _open(path)
    # It may have been unmounted since, or replaced along with the mount that it is a copy of.
    now = _views(view.process, view.namespace, view.line.device)
    current = next((each for each in now if _is_of(old, each.line)), None)
    if current and current.line.mountpoint == path and not _has_same_handle(old, fresh):
        if current.holds:
            raise GuestinitError(f"{current.holds} is mounted in it")
        spare = libc.clone_mount(old) if fails_calls_for else None
        if not _has_successor(current, address):
            try:
                libc.attach(successor, old, beneath=True)
            except OSError:  # before Linux 6.5
                _tuck(visitor, current, successor, stage)
        libc.unmount(f"fd/{old}", libc.MNT_DETACH)
        is_shared = "shared" in current.line.propagation
        libc.set_propagation(f"fd/{_open(path)}", "shared" if is_shared else "private")
        if spare is not None:
            visitor.leave()
            _fail_calls(spare, stage, fails_calls_for)
    elif libc.cached_stat("", at=old).device == libc.cached_stat("", at=fresh).device:
        libc.set_flags(f"fd/{old}", view.line.flags)  # a copy came with its original's


def shed(stage: str, address: str) -> None:
    """Rids our hidden namespace of the stage and of that server's mounts. Whoever is last to let
    go of one may have to wait for the server, and that is to be this child as it exits."""
    _Visitor()
    for line in _table():
        if line.mountpoint == stage or line.options.get("addr") == address:
            with suppress(OSError):
                libc.unmount(f"fd/{_open(line.mountpoint)}", libc.MNT_DETACH)


class _Visitor:
    """Works in its own folder of our /proc, since another namespace's need not show it."""

    def __init__(self) -> None:
        self._folder = os.open("/proc/self", os.O_PATH)
        self._home = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        os.fchdir(self._folder)

    def enter(self, process: str, only_of: int = 0) -> bool:
        self.leave()
        with open(f"{process}/ns/mnt", "rb", 0) as namespace:
            with open(fcntl.ioctl(namespace, _OWNER_OF_NAMESPACE), "rb", 0) as owner:
                if only_of not in (0, os.fstat(owner.fileno()).st_ino):
                    return False
            self._join(namespace.fileno())
        return True

    def leave(self) -> None:
        self._join(self._home)

    def _join(self, namespace: int) -> None:
        libc.join(namespace)
        os.fchdir(self._folder)


def _table() -> list[Line]:
    return mountinfo.parse(os.fsdecode(Path("mountinfo").read_bytes()))


def _views(process: str, namespace: str, device: str) -> Iterator[View]:
    lines = {line.number: line for line in _table()}
    # The kernel mounts a server's further file systems by itself, and will do so again.
    inner = {
        line.parent: line.mountpoint
        for line in lines.values()
        if line.parent in lines and not _is_submount(line, lines[line.parent])
    }
    for line in lines.values():
        if line.device == device and line.parent in lines and line.mountpoint != "/":
            yield View(process, namespace, line, lines[line.parent], inner.get(line.number, ""))


def _folder(line: Line) -> str:
    """NFS shows which folder is bound in the source, and other file systems in the root."""
    export = mountinfo.split_source(line.source)[1].rstrip("/")
    return (export + line.root).rstrip("/") or "/"


def _is_submount(line: Line, parent: Line) -> bool:
    path = line.mountpoint[len(parent.mountpoint) :]
    is_nfs = line.fstype in mountinfo.NFS_TYPES
    return is_nfs and bool(path) and line.source == parent.source.rstrip("/") + path


def _has_successor(view: View, address: str) -> bool:
    """As when a kill came between the two steps."""
    line, beneath = view.line, view.parent
    is_alike = beneath.fstype == line.fstype and _folder(beneath) == _folder(line)
    is_alike &= beneath.options.get("addr", address) == address
    return is_alike and not view.within_parent and beneath.device != line.device


def _open(path: str) -> int:
    """Follows no symlink, asks no server about the last part, and sets off no automounter there."""
    folder, name = os.path.split(path)
    with folders.opened(folder, to_read=False) as above:
        return os.open(name or ".", os.O_PATH | os.O_NOFOLLOW, dir_fd=above)


def _is_of(descriptor: int, line: Line) -> bool:
    is_its_number = f"mnt_id:\t{line.number}\n" in Path(f"fdinfo/{descriptor}").read_text()
    return is_its_number and libc.cached_stat("", at=descriptor).device == line.device


def _has_same_handle(one: int, other: int) -> bool:
    """A mount that was made since the handles changed can share the device of the dead ones."""
    with suppress(OSError):  # version 4.0 gives none
        return libc.file_handle(f"fd/{one}") == libc.file_handle(f"fd/{other}")
    return False


def _tuck(visitor: _Visitor, view: View, successor: int, stage: str) -> None:
    """A mount that propagates to a place which is taken goes beneath what is there. So this one
    is made on a peer of the view's parent, in our hidden namespace."""
    parent = _open_parent(visitor, view)
    if is_lent := "shared" not in view.parent.propagation:
        libc.set_propagation(f"fd/{parent}", "shared")
    try:
        peer = libc.clone_mount(parent)
        visitor.leave()
        libc.attach(peer, _open(stage))
        libc.attach(successor, _open(stage + view.within_parent))
    finally:
        visitor.enter(view.process)
        if is_lent:  # "slave" gives it back the master that it had, if any
            was = "unbindable" if "unbindable" in view.parent.propagation else "slave"
            libc.set_propagation(f"fd/{parent}", was)
    if (view.line.number, view.line.parent) in ((each.number, each.parent) for each in _table()):
        raise GuestinitError("the new mount did not arrive beneath it")


def _open_parent(visitor: _Visitor, view: View) -> int:
    if view.within_parent or view.parent.fstype != "autofs":
        parent = _open(view.parent.mountpoint)
    else:  # the view covers it, and only its driver can open it
        visitor.leave()
        driver, path = os.open("/dev/autofs", os.O_RDONLY), os.fsencode(view.line.mountpoint)
        visitor.enter(view.process)
        device = os.makedev(*map(int, view.parent.device.split(":")))
        size = _AUTOFS_REQUEST.size + len(path) + 1
        request = bytearray(_AUTOFS_REQUEST.pack(1, 0, size, -1, device) + path + b"\0")
        fcntl.ioctl(driver, _OPEN_AUTOFS, request)
        parent = _AUTOFS_REQUEST.unpack_from(request)[3]
    if not _is_of(parent, view.parent):
        raise GuestinitError("it is on top of another mount, and that needs Linux 6.5")
    return parent


def _fail_calls(dead: int, stage: str, seconds: float) -> None:
    """Forcing fails only the calls that are under way, and a holder makes more as it closes its
    files. Our descriptor keeps this mount busy, so that it can be forced again and again."""
    libc.set_propagation(stage, "private")
    libc.attach(dead, _open(stage))
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError):
            libc.unmount(f"fd/{dead}", libc.MNT_FORCE)
        time.sleep(0.1)
