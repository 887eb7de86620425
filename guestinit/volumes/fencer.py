"""Keeps the plan's fences in the kernel, and hurries a mount back once its own is open."""

import logging
from collections.abc import Collection
from concurrent.futures import Future
from functools import partial
from typing import Optional

from guestinit.brands.base import Brand, Firewall
from guestinit.model import Fence, Mount
from guestinit.plan.actions import Move
from guestinit.runtime.jobs import Jobs
from guestinit.runtime.logs import cause

log = logging.getLogger(__name__)


class Fencer:
    def __init__(self, brand: Brand, jobs: Jobs) -> None:
        self.closed: set[str] = set()  # as far as the kernel has taken them
        self._brand = brand
        self._firewall: Optional[Firewall] = brand.relay.firewall if brand.relay else None
        self._jobs = jobs
        self._fences: frozenset[Fence] = frozenset()
        self._is_due = False
        self._proven: dict[str, float] = {}
        self._back: dict[str, Mount] = {}
        self._failure = ""

    def renew(self) -> None:
        self._is_due = bool(self._fences or self._failure)

    def vouch_for(self, address: str, asked: float) -> None:
        self._proven[address] = asked

    def reconnect(self, mount: Mount) -> None:
        self._back[mount.address] = mount

    def keep(self, fences: frozenset[Fence], moves: Collection[Move]) -> None:
        """While a move is under way, some transports may still point at the old address, and the
        new server may reset what is left of the old connection."""
        self._firewall = self._brand.firewall or self._firewall  # which may have fences to open
        arriving = {move.address for move in moves}
        leaving = {mount.address for move in moves for mount in move.mounts} - arriving
        kept = {f for f in self._fences if f.is_closed and f.address in leaving}
        unwatched = arriving - {fence.address for fence in self._fences}
        fences = frozenset(f for f in fences | kept if f.is_closed or f.address not in unwatched)
        # To close the address that a move is leaving would slow it, so that waits for a renewal.
        has_changed = any(fence.address not in leaving for fence in fences ^ self._fences)
        is_due = self._is_due or self._back or has_changed or (fences and self._proven)
        if is_due and not self._jobs.running("fence"):
            opened = dict.fromkeys(_closed(self._fences) - _closed(fences), 0.0)
            work = partial(self._apply, fences, opened | self._proven, [*self._back.values()])
            self._jobs.start("fence", None, work, partial(self._note, _closed(fences)))
            self._fences, self._is_due, self._proven, self._back = fences, False, {}, {}

    def _apply(self, fences: frozenset[Fence], proven: dict[str, float], back: list[Mount]) -> None:
        try:
            if self._firewall:
                self._firewall.fence(fences, proven)
        finally:
            for mount in back:
                self._brand.reconnect(mount)

    def _note(self, closed: set[str], outcome: "Future[None]") -> bool:
        failure = cause(error) if (error := outcome.exception()) else ""
        if failure and failure != self._failure:
            step = "leave vacated addresses unused until that is mended"
            log.warning("no volume is fenced from strangers: %s; %s", failure, step)
        before, self.closed, self._failure = self.closed, set() if failure else closed, failure
        return self.closed != before


def _closed(fences: Collection[Fence]) -> set[str]:
    return {fence.address for fence in fences if fence.is_closed}
