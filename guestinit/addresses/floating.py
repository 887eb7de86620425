"""Runs the floating addresses' passes beside the volumes'."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Optional

from guestinit.addresses import listing
from guestinit.addresses.reconciler import Addresses, Outcome
from guestinit.config import Config
from guestinit.model import ADDRESSES_KEY, NICS_KEY, MountTable, Problem
from guestinit.runtime.jobs import Jobs
from guestinit.runtime.logs import cause
from guestinit.sources.gather import Sources

_EVERY, _MOST_REST = 60, 5
_SPACING = 0.2  # our own changes wake us too
_PAST_TENSE = {"attach": "attached", "restore": "restored", "detach": "detached"}

Inputs = tuple[Optional[str], Optional[str], frozenset[str]]


def inputs(sources: Sources, table: MountTable) -> Inputs:
    servers = frozenset(mount.address for mount in table.nfs)
    return sources.value(ADDRESSES_KEY), sources.value(NICS_KEY), servers


def check_list(value: str) -> None:
    """Raises InputError for a value that must not replace the last good one."""
    listing.read(value, ())


class Floating:
    def __init__(
        self, config: Config, backend: str, record: Callable[..., None], jobs: Jobs
    ) -> None:
        self.addresses = Addresses(config, backend)
        self.outcome = Outcome()
        self._jobs, self._running = jobs, jobs.running("addresses")
        self._add_event = record
        self._inputs: Optional[Inputs] = None
        self._due = 0.0
        self._started = self._ended = -math.inf

    def hurry(self) -> None:
        self._due = min(self._due, self._ended + _SPACING)

    def network_changed(self) -> None:
        """Some guests' networks never stop changing, so passes that find nothing to do are kept
        to a tenth of the time."""
        is_idle = not (self.outcome.actions or self._running)
        rest = min(9 * (self._ended - self._started), _MOST_REST) if is_idle and self._inputs else 0
        self._due = min(self._due, self._ended + max(rest, _SPACING))

    def next_due(self) -> float:
        return math.inf if self._running else self._due

    def is_behind(self, since: float) -> bool:
        return self.addresses.config.addresses_enabled and self._started < since

    def start(self, current: Inputs, act: bool) -> None:
        if not (act and self.addresses.config.addresses_enabled):
            self.outcome, self._inputs, self._due = Outcome(), None, math.inf
        elif not self._running and (current != self._inputs or time.monotonic() >= self._due):
            self._inputs, self._due, self._started = current, math.inf, time.monotonic()
            work = partial(self.addresses.reconcile, *current)
            self._jobs.start("addresses", None, work, self._finish)

    def _finish(self, result: "Future[Outcome]") -> None:
        if error := result.exception():
            self.outcome = Outcome(
                self.outcome.statuses, problems=(Problem("addresses", cause(error)),)
            )
        else:
            self.outcome = result.result()
        for action in self.outcome.actions:
            kind = _PAST_TENSE[action["action"]]
            self._add_event(kind, action["address"], f"on {action['interface']}")
        self._ended = time.monotonic()
        wait = _EVERY if self.outcome.retry is None else min(self.outcome.retry, _EVERY)
        self._due = max(min(self._due, self._ended + wait), self._ended + _SPACING)
