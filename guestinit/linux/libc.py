"""System calls that Python does not wrap. Those that take an NFS path belong in a child."""

import ctypes
import errno
import fcntl
import os
import signal
import struct
from collections.abc import Collection
from typing import NamedTuple, Optional

from guestinit.runtime import folders

MNT_FORCE, MNT_DETACH, MNT_EXPIRE, UMOUNT_NOFOLLOW = 0x1, 0x2, 0x4, 0x8

_libc = ctypes.CDLL(None, use_errno=True)
_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW, _AT_SYMLINK_FOLLOW = 0x100, 0x400
_AT_NO_AUTOMOUNT, _AT_EMPTY_PATH, _AT_STATX_DONT_SYNC = 0x800, 0x1000, 0x4000
_STATX_WANTED = 0x8 | 0x10 | 0x20 | 0x100  # uid, gid, atime and inode number
# NFS gives these unasked. Newer kernels then mark the type as valid, and the ctime only if it is.
_STATX_TYPE, _STATX_CTIME = 0x1, 0x80
_STATX = struct.Struct("=I16xII4xQ24xqI20xqI28xII")
_Buffer = ctypes.c_char * 256
_MS_REMOUNT, _MS_BIND, _MS_REC, _MS_STRICTATIME = 0x20, 0x1000, 0x4000, 0x1000000
_PROPAGATION = {"unbindable": 0x20000, "private": 0x40000, "slave": 0x80000, "shared": 0x100000}
_MOUNT_FLAGS = {"ro": 0x1, "nosuid": 0x2, "nodev": 0x4, "noexec": 0x8, "nosymfollow": 0x100}
_MOUNT_FLAGS |= {"noatime": 0x400, "nodiratime": 0x800, "relatime": 0x200000}
_CLONE_FS, _CLONE_NEWNS = 0x200, 0x20000
_OPEN_TREE, _MOVE_MOUNT = 428, 429  # system calls of Linux 5.2, which few C libraries wrap
_OPEN_TREE_CLONE, _BOTH_BY_DESCRIPTOR, _BENEATH = 0x1, 0x4 | 0x40, 0x200
_PR_SET_PDEATHSIG = 1
_MOST_HANDLE_BYTES = 128
_FLAGS_IOCTL = ctypes.sizeof(ctypes.c_long) << 16 | ord("f") << 8
_GET_FLAGS, _SET_FLAGS = 0x80000001 | _FLAGS_IOCTL, 0x40000002 | _FLAGS_IOCTL
_IMMUTABLE = 0x10
# Older C libraries, and musl before 1.2.5, have no statx().
_STATX_NUMBERS = {"x86_64": 332, "i686": 383, "aarch64": 291}
_BPF_NUMBERS = {"x86_64": 321, "aarch64": 280}


class CachedStat(NamedTuple):
    device: str
    inode: int
    owner: tuple[int, int]
    changed: int  # nanoseconds
    accessed: int
    is_outdated: Optional[bool] = None  # its ctime


def cached_stat(path: str, follow: bool = True, at: int = _AT_FDCWD) -> CachedStat:
    """What the kernel last knew of a file, without asking its server."""
    buffer = _Buffer()
    flags = _AT_STATX_DONT_SYNC | _AT_NO_AUTOMOUNT | (0 if follow else _AT_SYMLINK_NOFOLLOW)
    flags |= 0 if path else _AT_EMPTY_PATH
    arguments = (at, os.fsencode(path), flags, _STATX_WANTED, buffer)
    if hasattr(_libc, "statx"):
        _check(_libc.statx(*arguments), path)
    else:
        _check(_libc.syscall(_STATX_NUMBERS.get(os.uname().machine, -1), *arguments), path)
    valid, uid, gid, inode, *times, major, minor = _STATX.unpack_from(buffer)
    atime, atime_ns, ctime, ctime_ns = times
    is_outdated = not valid & _STATX_CTIME if valid & _STATX_TYPE else None
    changed, accessed = ctime * 10**9 + ctime_ns, atime * 10**9 + atime_ns
    return CachedStat(f"{major}:{minor}", inode, (uid, gid), changed, accessed, is_outdated)


def file_handle(path: str, follow: bool = True) -> bytes:
    buffer = ctypes.create_string_buffer(struct.pack("=I", _MOST_HANDLE_BYTES), 136)
    mount_id = ctypes.byref(ctypes.c_int())
    name, flags = os.fsencode(path), _AT_SYMLINK_FOLLOW if follow else 0
    _check(_libc.name_to_handle_at(_AT_FDCWD, name, buffer, mount_id, flags), path)
    return buffer.raw[8 : 8 + struct.unpack_from("=I", buffer)[0]]


def open_handle(handle: bytes) -> int:
    """On the NFS mount of the working directory. There a handle's type is its length in words."""
    whole = struct.pack("=Ii", len(handle), len(handle) // 4) + handle
    descriptor: int = _libc.open_by_handle_at(_AT_FDCWD, whole, os.O_PATH)
    _check(descriptor, "a handle")
    return descriptor


def cover_root(mountpoint: str) -> int:
    """For a child. Returns a mount namespace of its own, with that mount on top of its root."""
    hide_mounts()
    namespace = os.open("/proc/self/ns/mnt", os.O_RDONLY)
    mount(mountpoint, "/", flags=_MS_BIND)
    return namespace


def join(namespace: int) -> None:
    """Takes this thread alone to the top of a mount namespace. `chdir` would ask a server first."""
    _check(_libc.unshare(_CLONE_FS), "unshare")
    _check(_libc.setns(namespace, _CLONE_NEWNS), "setns")


def bind(source: str, folder: str) -> None:
    with folders.opened(folder, to_read=False) as descriptor:
        mount(source, f"/proc/self/fd/{descriptor}", flags=_MS_BIND)


def mount(source: str, path: str, kind: str = "", options: str = "", flags: int = 0) -> None:
    names = os.fsencode(source), os.fsencode(path), kind.encode()
    data = os.fsencode(options) or None
    _check(_libc.mount(*names, ctypes.c_ulong(flags), data), path)


def set_flags(path: str, names: Collection[str]) -> None:
    """Those of one mount and not of its file system, as the mount table spells them."""
    flags = sum(_MOUNT_FLAGS.get(name, 0) for name in names)
    flags |= 0 if "noatime" in names or "relatime" in names else _MS_STRICTATIME
    mount("", path, flags=_MS_REMOUNT | _MS_BIND | flags)


def set_propagation(path: str, kind: str) -> None:
    mount("", path, flags=_PROPAGATION[kind])


def can_attach() -> bool:
    """Whether this kernel makes mounts by descriptor."""
    try:
        os.close(_open_tree("/", 0))
    except OSError:
        return False
    return True


def clone_mount(descriptor: int) -> int:
    """A bind of it, which is in no namespace until it is attached."""
    return _open_tree("", _OPEN_TREE_CLONE | _AT_EMPTY_PATH, descriptor)


def attach(clone: int, place: int, beneath: bool = False) -> None:
    flags = _BOTH_BY_DESCRIPTOR | (_BENEATH if beneath else 0)
    _check(_libc.syscall(_MOVE_MOUNT, clone, b"", place, b"", flags), "move_mount")


def hide_mounts() -> None:
    """Gives this thread and its children a mount namespace whose new mounts nobody else sees.

    Raises OSError where `bind_for` could not bring one out of it.
    """
    os.close(_open_tree("/", 0))
    _check(_libc.unshare(_CLONE_NEWNS), "unshare")
    mount("", "/", flags=_MS_REC | _PROPAGATION["slave"])


def bind_for(thread: str, source: str, folder: str) -> None:
    """Binds our `source` on the `folder` of the thread with that path in /proc. For a child, which
    is left in that thread's namespace."""
    tree, root = _open_tree(source, _OPEN_TREE_CLONE), os.open(f"{thread}/root", os.O_PATH)
    _check(_libc.setns(os.open(f"{thread}/ns/mnt", os.O_RDONLY), _CLONE_NEWNS), thread)
    os.fchdir(root)  # which need not be the namespace's
    os.chroot(".")
    with folders.opened(folder, to_read=False) as descriptor:
        attach(tree, descriptor)


def unmount(path: str, flags: int = 0) -> None:
    """Unlike the umount program, does not call a mountd that may have moved."""
    _check(_libc.umount2(os.fsencode(path), flags), path)


def mount_bpffs(path: str) -> None:
    mount("bpf", path, "bpf", "mode=700")


def bpf(command: int, attributes: bytes) -> int:
    number = _BPF_NUMBERS.get(os.uname().machine, -1)
    result: int = _libc.syscall(number, command, attributes, len(attributes))
    _check(result, "bpf")
    return result


def sync_file_system(path: str) -> None:
    with folders.opened(path) as descriptor:
        _check(_libc.syncfs(descriptor), path)


def die_with_parent() -> None:
    """For a child whose late success would come as a surprise to the next agent."""
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def set_immutable(directory: str, immutable: bool) -> None:
    """Does nothing on a file system that has no such flag."""
    with folders.opened(directory) as descriptor:
        try:
            (flags,) = struct.unpack_from("=I", fcntl.ioctl(descriptor, _GET_FLAGS, bytes(8)))
            wanted = flags | _IMMUTABLE if immutable else flags & ~_IMMUTABLE
            if wanted != flags:
                fcntl.ioctl(descriptor, _SET_FLAGS, struct.pack("=I4x", wanted))
        except OSError as error:
            if error.errno not in (errno.ENOTTY, errno.EOPNOTSUPP, errno.EROFS, errno.EPERM):
                raise


def _open_tree(path: str, flags: int, at: int = _AT_FDCWD) -> int:
    tree: int = _libc.syscall(_OPEN_TREE, at, os.fsencode(path), flags | os.O_CLOEXEC)
    _check(tree, path)
    return tree


def _check(status: int, path: str) -> None:
    if status < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), path)
