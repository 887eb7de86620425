"""Finds the NFS mounts that only another mount namespace shows, and a path to each."""

import os
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from guestinit.linux import holders, nfsfs
from guestinit.linux.nfsfs import Tables
from guestinit.model import Mount


class Namespaces:
    """Holds no descriptor of one, which would keep it and its mounts alive."""

    def __init__(self, proc: Path) -> None:
        self._proc = proc
        self._lock = threading.Lock()
        self._searched_for: object = None
        self._processes: Collection[str] = ()  # one in each namespace that has such a mount
        self._found: set[str] = set()

    def reveal(self, tables: Tables) -> Tables:
        """A mount that was detached is in no table, so /proc is searched only on a change."""
        hidden = {m.device: tables.superblocks[m.device] for m in tables.mounts if not m.mountpoint}
        if not hidden:
            return tables
        with self._lock:
            found = dict(self._read(self._processes, hidden.keys(), tables))
            if hidden != self._searched_for or self._found - {m.device for m in found}:
                found = dict(self._read(self._representatives(), hidden.keys(), tables))
            self._searched_for, self._processes = hidden, [*dict.fromkeys(found.values())]
            self._found = devices = {mount.device for mount in found}
        rest = (mount for mount in tables.mounts if mount.device not in devices)
        return tables._replace(mounts=(*rest, *found))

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
