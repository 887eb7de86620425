"""The mounts that were unmounted lazily, and are still in use. The kernel then shows neither their
source nor their options, so those are noted while it does."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from guestinit.errors import GuestinitError
from guestinit.linux import holders, libc
from guestinit.linux.nfsfs import Tables
from guestinit.model import DETACHED, Mount, Move, Options
from guestinit.runtime import child
from guestinit.runtime.store import Store

_FILE = "shown.json"
_TIMEOUT = 10


class _Shown(NamedTuple):
    superblock: str  # which tells when its device's number is used again
    mountpoint: str
    namespace: str
    host: str
    export: str
    mode: str
    minor_version: int
    options: Options


class _Stored(NamedTuple):
    devices: dict[str, _Shown]


class Detached:
    def __init__(self, store: Store) -> None:
        self._store = store
        (self._shown,) = store.read(_FILE, _Stored) or _Stored({})

    def restore(self, tables: Tables) -> Tables:
        """Describes the file systems that no mount table shows, as one last did."""

        def restored(mount: Mount) -> Mount:
            shown = None if mount.mountpoint else self._shown.get(mount.device)
            if not shown or shown.superblock != _superblock(tables, mount):
                return mount
            fields = {name: getattr(shown, name) for name in _Shown._fields[2:]}
            return mount._replace(mountpoint=DETACHED + mount.device + shown.mountpoint, **fields)

        return tables._replace(mounts=tuple(map(restored, tables.mounts)))

    def note(self, tables: Tables) -> None:
        """Of several views of a file system, the widest stands for all."""
        shown = {d: each for d, each in self._shown.copy().items() if d in tables.superblocks}
        for mount in sorted(tables.mounts, key=lambda mount: len(mount.export))[::-1]:
            if mount.is_shown and mount.is_of_our_network:
                fields = (getattr(mount, name) for name in _Shown._fields[1:])
                shown[mount.device] = _Shown(_superblock(tables, mount), *fields)
        self._shown = shown

    def forget(self, mount: Mount) -> None:
        """One that we take off ourselves has been given up."""
        self._shown.pop(mount.device, None)

    def save(self) -> None:
        self._store.write(_FILE, _Stored(self._shown.copy()))


def _superblock(tables: Tables, mount: Mount) -> str:
    return " ".join(map(str, tables.superblocks[mount.device]))


def within_reach(proc: Path, move: Move) -> Move:
    """With each detached mount reached through a file that is open on it, if there is one."""
    devices, links = [mount.device for mount in move.mounts if mount.is_detached], {}
    with suppress(GuestinitError):
        if devices:
            links = child.call("finding a detached mount", _TIMEOUT, _links, proc, devices)
    mounts = [m._replace(mountpoint=links.get(m.device, m.mountpoint)) for m in move.mounts]
    return move._replace(mounts=tuple(m for m in mounts if m.is_shown) or move.mounts)


def _links(proc: Path, devices: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for use in holders.uses(holders.processes(proc), map(holders.mark_of, devices)):
        with suppress(OSError):
            if (device := libc.cached_stat(use.link).device) in devices:
                found[device] = use.link
        if len(found) == len(devices):
            break
    return found
