"""Runs the floating addresses' passes beside the volumes'."""

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Optional

from guestinit.addresses import listing
from guestinit.addresses.reconciler import Addresses, Outcome
from guestinit.config import Config
from guestinit.inputs.values import without_prefix
from guestinit.model import ADDRESSES_KEY, NICS_KEY, AddressStatus, MountTable, Problem
from guestinit.runtime.jobs import Jobs
from guestinit.runtime.logs import cause
from guestinit.sources.gather import Sources

log = logging.getLogger(__name__)

_EVERY, _MOST_REST = 60, 5
_SPACING = 0.2  # our own changes wake us too
_PATIENCE = 5  # seconds that a new address waits before the log says so
_UNSEEN = "the network is being read, and checked for another host that has it"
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
        self._last = Outcome()
        self._unseen: list[AddressStatus] = []  # listed, and no pass has reported on them yet
        self._jobs, self._running = jobs, jobs.running("addresses")
        self._add_event = record
        self._inputs: Optional[Inputs] = None  # of the latest pass
        self._lists: object = None  # from which `_unseen` was taken
        self._due, self._log_due = 0.0, math.inf
        self._started = self._ended = -math.inf

    @property
    def outcome(self) -> Outcome:
        return self._last._replace(statuses=(*self._last.statuses, *self._unseen))

    def hurry(self) -> None:
        self._due = min(self._due, self._ended + _SPACING)

    def network_changed(self) -> None:
        """Some guests' networks never stop changing, so passes that find nothing to do are kept
        to a tenth of the time."""
        is_idle = not (self._last.actions or self._running)
        rest = min(9 * (self._ended - self._started), _MOST_REST) if is_idle and self._inputs else 0
        self._due = min(self._due, self._ended + max(rest, _SPACING))

    def next_due(self) -> float:
        return self._log_due if self._running else self._due

    def is_behind(self, since: float) -> bool:
        return self.addresses.config.addresses_enabled and self._started < since

    def start(self, current: Inputs, act: bool) -> None:
        config, now = self.addresses.config, time.monotonic()
        if not (act and config.addresses_enabled):
            self._last, self._unseen, self._inputs, self._lists = Outcome(), [], None, None
            self._due = self._log_due = math.inf
            return
        if (lists := (current[0], config.addresses)) != self._lists:
            self._lists, self._log_due = lists, now + _PATIENCE
            self._await(self.addresses.read(current[0]).all_as("attaching", _UNSEEN))
        if now >= self._log_due:
            self._log_due = math.inf
            for each in self._unseen:
                log.info("%s: still attaching: %s", each["address"], each["reason"])
        if not self._running and (current != self._inputs or now >= self._due):
            self._inputs, self._due, self._started = current, math.inf, now
            work = partial(self.addresses.reconcile, *current)
            self._jobs.start("addresses", None, work, self._finish)

    def _await(self, listed: list[AddressStatus]) -> None:
        seen = {without_prefix(each["address"]) for each in self._last.statuses}
        self._unseen = [each for each in listed if without_prefix(each["address"]) not in seen]

    def _finish(self, result: "Future[Outcome]") -> None:
        if error := result.exception():
            problem = Problem("addresses", cause(error))
            self._last = Outcome(self._last.statuses, problems=(problem,))
        else:
            self._last = result.result()
        self._await(self._unseen)
        for action in self._last.actions:
            kind = _PAST_TENSE[action["action"]]
            self._add_event(kind, action["address"], f"on {action['interface']}")
        self._ended = time.monotonic()
        wait = _EVERY if self._last.retry is None else min(self._last.retry, _EVERY)
        self._due = max(min(self._due, self._ended + wait), self._ended + _SPACING)
