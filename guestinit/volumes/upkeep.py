"""Chores around the mounts: bare mountpoints, and whatever the brand keeps."""

import logging
from collections.abc import Callable, Container, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from guestinit.brands.base import Brand
from guestinit.model import Mount, MountTable, Wanted, ancestors
from guestinit.plan import Decision
from guestinit.runtime.jobs import Jobs
from guestinit.runtime.logs import cause
from guestinit.volumes import mountpoints
from guestinit.volumes.identities import Identities

log = logging.getLogger(__name__)

_TIDYING = "housekeeping"
_MOST_AT_ONCE = 8


class Upkeep:
    def __init__(self, brand: Brand, identities: Identities, wake: Callable[[], None]) -> None:
        self.jobs = Jobs(wake)  # a mountpoint's chore has the mountpoint as its key
        self.errors: dict[str, str] = {}
        self._brand = brand
        self._identities = identities
        self._sealed: set[str] = set()
        self._tidied: object = None

    def tidy_again(self) -> None:
        self._tidied = None

    def start(
        self, wanted: Wanted, table: MountTable, decisions: Sequence[Decision], busy: Container[str]
    ) -> None:
        if self._tidied != (wanted.volumes, table) and _TIDYING not in self.jobs:
            self._tidied = (wanted.volumes, table)
            self._chore(_TIDYING, partial(self._brand.tidy, wanted.volumes, table))

        absent = {
            d.mountpoint for d in decisions if d.volume and not d.mount and d.state != "paused"
        }
        self._sealed &= absent
        for decision in decisions:
            path = decision.mountpoint
            is_due = decision.trouble and path in absent and path not in self._sealed
            if is_due and path not in busy and len(self.jobs) < _MOST_AT_ONCE:
                self._sealed.add(path)
                self._identities.directories.setdefault(path, False)
                seal = partial(mountpoints.prepare, self._brand, path)
                self.jobs.start(path, seal, partial(self._note_sealed, path))

        mounted = {mount.mountpoint for mount in table.nfs}
        in_use = {decision.mountpoint for decision in decisions} | mounted | set(table.others)
        for path in self._identities.directories.keys() - in_use if wanted.complete else ():
            if path not in self.jobs and path not in busy and len(self.jobs) < _MOST_AT_ONCE:
                made = self._identities.directories.pop(path)
                # A directory on a volume may be another guest's mountpoint too.
                if mounted.isdisjoint(ancestors(path)):
                    release = partial(mountpoints.release, self._brand, path, made)
                    self.jobs.start(path, release, lambda _: None)

    def reconnect(self, mount: Mount) -> None:
        work = partial(self._brand.reconnect, mount)
        self.jobs.start(("reconnect", mount.address), work, lambda _: None)

    def reclaim_locks(self, mount: Mount, root: bytes, reclaiming: Callable[[], None]) -> None:
        def note(outcome: "Future[bool]") -> None:
            if error := outcome.exception():
                message = "%s: version 3 locks are lost if %s has restarted: %s"
                log.warning(message, mount.mountpoint, mount.address, cause(error))
            elif outcome.result():
                reclaiming()

        work = partial(self._brand.reclaim_locks, mount, root)
        self.jobs.start(("reclaim", mount.device, mount.address), work, note)

    def _chore(self, key: str, work: Callable[[], object]) -> None:
        def note(outcome: "Future[Any]") -> None:
            self.errors.pop(key, None)
            if error := outcome.exception():
                self.errors[key] = cause(error)

        self.jobs.start(key, work, note)

    def _note_sealed(self, path: str, outcome: "Future[mountpoints.Prepared]") -> None:
        if error := outcome.exception():
            log.warning("%s", cause(error))
            return
        prepared = outcome.result()
        self._identities.directories[path] = self._identities.directories.get(path) or prepared.made
        if prepared.files:
            log.warning("%s already holds local files, such as %s", path, prepared.files[0])
