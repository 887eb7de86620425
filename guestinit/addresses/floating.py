"""Runs the floating addresses' passes beside the volumes'."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Optional

from guestinit.addresses import Addresses, Outcome, listing
from guestinit.config import Config
from guestinit.model import ADDRESSES_KEY, NICS_KEY, MountTable, Problem
from guestinit.runtime.jobs import Jobs
from guestinit.runtime.logs import cause
from guestinit.sources import Sources

_EVERY = 60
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
        self, config: Config, backend: str, record: Callable[..., None], wake: Callable[[], None]
    ) -> None:
        self.addresses = Addresses(config, backend)
        self.outcome = Outcome()
        self.jobs = Jobs(wake)
        self._add_event = record
        self._inputs: Optional[Inputs] = None
        self._due = 0.0
        self._started = self._ended = -math.inf

    def hurry(self) -> None:
        self._due = min(self._due, self._ended + _SPACING)

    def next_due(self) -> float:
        return self._due if self.addresses.config.addresses_enabled and not self.jobs else math.inf

    def is_behind(self, since: float) -> bool:
        return self.addresses.config.addresses_enabled and self._started < since

    def start(self, current: Inputs, act: bool) -> None:
        if not (act and self.addresses.config.addresses_enabled):
            self.outcome, self._inputs, self._due = Outcome(), None, math.inf
        elif not self.jobs and (current != self._inputs or time.monotonic() >= self._due):
            self._inputs, self._due, self._started = current, math.inf, time.monotonic()
            self.jobs.start("addresses", partial(self.addresses.reconcile, *current), self._finish)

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
