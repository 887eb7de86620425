"""Chores around the mounts: bare mountpoints, and whatever the brand keeps."""

import logging
import math
import time
from collections.abc import Callable, Container, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from guestinit.brands.base import Brand
from guestinit.model import LEASE, Mount, MountTable, Volume, Wanted, ancestors
from guestinit.plan import Decision
from guestinit.runtime.backoff import doubling
from guestinit.runtime.jobs import Jobs
from guestinit.runtime.logs import cause
from guestinit.volumes import mountpoints
from guestinit.volumes.identities import Identities

log = logging.getLogger(__name__)

_FIRST_RETRY, _LONGEST_RETRY = 5, 300  # seconds
_TIDYING = "housekeeping"
_MOST_AT_ONCE = 8


class _Reclaim(NamedTuple):
    """Tried for as long as the server's grace period may last."""

    root: bytes
    reclaiming: Callable[[], None]
    look: Callable[[], None]
    began: float
    failures: int = 0
    due: float = 0


class Upkeep:
    def __init__(self, brand: Brand, identities: Identities, jobs: Jobs, prepares: bool) -> None:
        """It `prepares` for moves, unless this process will have ended before the next."""
        self.is_allowed = False  # an agent that only looks does no chores
        self.errors: dict[str, str] = {}
        self._brand = brand
        self._identities = identities
        self._jobs = jobs
        self._prepares = prepares
        self._sealed: set[str] = set()
        self._tidied: object = None
        self._failures, self._retry_at = 0, math.inf
        self._locked: Container[str] = ()
        self._retries: dict[Mount, _Reclaim] = {}

    def tidy_again(self) -> None:
        self._tidied = None

    def start(
        self, wanted: Wanted, table: MountTable, decisions: Sequence[Decision], busy: Container[str]
    ) -> None:
        def is_free(path: str) -> bool:
            running = self._jobs.running("mountpoint")
            return path not in busy and path not in running and len(running) < _MOST_AT_ONCE

        self._locked = table.locked
        ours = [volume for volume in wanted.volumes if not volume.is_followed]
        state = ours, table.nfs, table.others
        is_due = self._tidied != state or time.monotonic() >= self._retry_at
        if is_due and _TIDYING not in self._jobs.running("chore"):
            self._tidied = state
            tidy = partial(self._tidy, ours, table)
            self._jobs.start("chore", _TIDYING, tidy, self._note_tidied)

        absent = [d for d in decisions if d.volume and not d.mount and d.state != "paused"]
        self._sealed &= {decision.mountpoint for decision in absent}
        for path in (decision.mountpoint for decision in absent if decision.trouble):
            if path not in self._sealed and is_free(path):
                self._sealed.add(path)
                self._identities.directories.setdefault(path, False)
                seal = partial(mountpoints.prepare, self._brand, path)
                self._jobs.start("mountpoint", path, seal, partial(self._note_sealed, path))

        mounted = {mount.mountpoint for mount in table.nfs}
        in_use = {decision.mountpoint for decision in decisions} | mounted | set(table.others)
        for path in self._identities.directories.keys() - in_use if wanted.complete else ():
            if is_free(path):
                made = self._identities.directories.pop(path)
                # A directory on a volume may be another guest's mountpoint too.
                if mounted.isdisjoint(ancestors(path)):
                    release = partial(mountpoints.release, self._brand, path, made)
                    self._jobs.start("mountpoint", path, release)

    def reclaim_locks(
        self, mount: Mount, root: bytes, reclaiming: Callable[[], None], look: Callable[[], None]
    ) -> None:
        """`look` is called if the kernel's table may now tell of lost locks."""
        self._retries.pop(mount, None)
        if self.is_allowed:
            self._reclaim(mount, _Reclaim(root, reclaiming, look, time.monotonic()))

    def retry(self, is_proven: Callable[[Mount], bool], busy: Container[str]) -> None:
        """A mount that is not proven where it was will have a new connection, and begin again."""
        now, running = time.monotonic(), self._jobs.running("mountpoint")
        for mount, reclaim in [*self._retries.items()]:
            if now < reclaim.due:
                continue
            if mount.mountpoint in busy or mount.mountpoint in running:
                self._retries[mount] = reclaim._replace(due=now + 1)
                continue
            del self._retries[mount]
            if is_proven(mount):
                self._reclaim(mount, reclaim)

    def next_due(self) -> float:
        return min((reclaim.due for reclaim in self._retries.values()), default=math.inf)

    def _reclaim(self, mount: Mount, reclaim: _Reclaim) -> None:
        def note(outcome: "Future[bool]") -> None:
            if error := outcome.exception():
                if not reclaim.failures:
                    message = "%s: version 3 locks are lost if %s has restarted: %s"
                    log.warning(message, mount.mountpoint, mount.address, cause(error))
                failures = reclaim.failures + 1
                if (due := time.monotonic() + doubling(failures, 1, 8)) < reclaim.began + LEASE:
                    self._retries[mount] = reclaim._replace(failures=failures, due=due)
            elif outcome.result():
                reclaim.reclaiming()
                reclaim.look()
            elif mount.device in self._locked:
                reclaim.look()

        work = partial(self._brand.locks.reclaim, mount, reclaim.root)
        # Actions on the mountpoint wait for it: a lock that is reclaimed is not stranded.
        self._jobs.start("mountpoint", mount.mountpoint, work, note)

    def _tidy(self, volumes: Sequence[Volume], table: MountTable) -> None:
        try:
            self._brand.tidy(volumes, table)
        finally:
            if self._prepares:
                self._brand.prepare(table)

    def _note_tidied(self, outcome: "Future[None]") -> None:
        self.errors = {_TIDYING: cause(error)} if (error := outcome.exception()) else {}
        self._failures = self._failures + 1 if error else 0
        wait = doubling(self._failures, _FIRST_RETRY, _LONGEST_RETRY)
        self._retry_at = time.monotonic() + wait if error else math.inf

    def _note_sealed(self, path: str, outcome: "Future[mountpoints.Prepared]") -> None:
        if error := outcome.exception():
            log.warning("%s", cause(error))
            return
        prepared = outcome.result()
        self._identities.directories[path] = self._identities.directories.get(path) or prepared.made
        if prepared.files:
            log.warning("%s already holds local files, such as %s", path, prepared.files[0])
