"""Finds the NFS mounts that only another mount namespace shows, and a path to each."""

import math
import os
import re
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from guestinit.linux import holders, nfsfs
from guestinit.linux.nfsfs import Tables
from guestinit.model import Mount

_BACKING_DEVICES = "sys/class/bdi"
_SETTLES_IN = 5  # seconds, since a file system is listed before it is mounted anywhere


class Namespaces:
    """Holds no descriptor of one, which would keep it and its mounts alive."""

    def __init__(self, root: Path) -> None:
        self._root, self._proc = root, root / "proc"
        self._lock = threading.Lock()
        self._searched_for: object = None
        self._again_at = math.inf
        self._processes: Collection[str] = ()  # one in each namespace that has such a mount
        self._found: set[str] = set()

    def reveal(self, tables: Tables) -> Tables:
        """A mount that was detached is in no table, so /proc is searched only on a change."""
        hidden = {m.device: tables.superblocks[m.device] for m in tables.mounts if not m.mountpoint}
        if not (sought := self._unshown(tables) | hidden):
            return tables
        with self._lock:
            now, is_new = time.monotonic(), sought != self._searched_for
            found = dict(self._read(self._processes, sought.keys(), tables))
            if is_new or now >= self._again_at or self._found - {m.device for m in found}:
                found = dict(self._read(self._representatives(), sought.keys(), tables))
                is_whole = sought.keys() == {mount.device for mount in found}
                self._again_at = now + _SETTLES_IN if is_new and not is_whole else math.inf
            self._searched_for, self._processes = sought, [*dict.fromkeys(found.values())]
            self._found = devices = {mount.device for mount in found}
        rest = (mount for mount in tables.mounts if mount.device not in devices)
        return tables._replace(mounts=(*rest, *found))

    def _unshown(self, tables: Tables) -> dict[str, object]:
        """The devices that may be another network namespace's NFS, or else are FUSE's. The inode
        tells when a number is used again."""
        with suppress(OSError), os.scandir(self._root / _BACKING_DEVICES) as entries:
            remote = (entry for entry in entries if re.fullmatch("0:[0-9]+", entry.name))
            return {each.name: each.inode() for each in remote if each.name not in tables.devices}
        return {}

    def _representatives(self) -> Collection[str]:
        """Any user can arrange a namespace as they like, within a user namespace of their own."""
        ours, oldest = holders.target_of(f"{self._proc}/self/ns/user"), dict[str, str]()
        for process in holders.processes(self._proc):
            namespace = holders.target_of(f"{process}/ns/mnt")
            if namespace not in oldest and holders.target_of(f"{process}/ns/user") == ours:
                oldest[namespace] = process
        return oldest.values()

    def _read(
        self, processes: Collection[str], devices: Collection[str], tables: Tables
    ) -> Iterator[tuple[Mount, str]]:
        """Each file system as the first namespace that has it shows it."""
        owners: dict[str, str] = {}
        for process in processes:
            with suppress(OSError):
                namespace = os.readlink(f"{process}/ns/mnt").strip("mnt:[]")
                table = Path(process, "mountinfo").read_bytes()
                for mount in nfsfs.parse_mounts(table, tables.superblocks).nfs:
                    if (
                        mount.device in devices
                        and owners.setdefault(mount.device, process) == process
                    ):
                        path = f"{process}/root{mount.mountpoint}".rstrip("/")
                        yield mount._replace(mountpoint=path, namespace=namespace), process
