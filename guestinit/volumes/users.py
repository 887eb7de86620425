"""Finds out which volumes are busy, while their new address is still being looked for."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

from guestinit.brands.base import Brand
from guestinit.model import Mount, Relaying
from guestinit.plan import Decision
from guestinit.runtime.jobs import Jobs

_FRESH_FOR, _REFUSAL_COUNTS_FOR = 3, 60  # seconds
_RELAYING: dict[str, Relaying] = {"auto": "in need", "relay": "always"}  # by strategy


class Users:
    def __init__(self, brand: Brand, jobs: Jobs) -> None:
        self.busy: dict[str, bool] = {}  # by mountpoint
        self._brand = brand
        self._jobs = jobs
        self._good_until: dict[str, float] = {}

    @property
    def relaying(self) -> Relaying:
        return _RELAYING.get(self._brand.config.strategy, "never") if self._brand.relay else "never"

    def follow(self, decisions: Sequence[Decision], act: bool) -> None:
        relaying = self.relaying
        mounts = {
            d.mountpoint: d.mount
            for d in (decisions if relaying != "never" else ())
            if d.mount and not d.mount.group
            if d.trouble or (d.trouble is False and d.pending and relaying == "always")
        }
        kept = {*mounts, *(d.mountpoint for d in decisions if d.trouble is None)}
        self.busy = {path: is_busy for path, is_busy in self.busy.items() if path in kept}
        self._good_until = {path: at for path, at in self._good_until.items() if path in self.busy}
        for path, mount in mounts.items():
            if time.monotonic() >= self._good_until.get(path, 0):
                find = partial(self._brand.holders, mount)
                self._jobs.start("users", path, find, partial(self._note, mount, act))

    def refused(self, mountpoint: str) -> None:
        """The kernel would not unmount it: it has unwritten data, or a user that we cannot see."""
        self.busy[mountpoint] = True
        self._good_until[mountpoint] = time.monotonic() + _REFUSAL_COUNTS_FOR

    def _note(self, mount: Mount, act: bool, outcome: "Future[Sequence[object]]") -> bool:
        before = self.busy.get(path := mount.mountpoint)
        self.busy[path] = is_busy = not outcome.exception() and bool(outcome.result())
        self._good_until[path] = time.monotonic() + _FRESH_FOR
        if is_busy and act and not before and self._brand.relay:
            # If this fails, the move will meet the same fault, and tell of it.
            self._jobs.start("users", None, self._brand.relay.prepare)
        return is_busy != before
