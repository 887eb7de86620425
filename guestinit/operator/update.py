"""Writes the fixes, a few guests at a time, and waits for their jobs."""

import heapq
import itertools
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Callable, NamedTuple, Optional

from guestinit.model import OWNER_KEY
from guestinit.operator.rewrite import Change, Rewrite
from guestinit.operator.vmapi import Guest, Vmapi
from guestinit.runtime.backoff import doubling
from guestinit.runtime.web import WebError

_TIMEOUT = 30.0  # seconds for somebody else's job, which a tenant could keep coming
_MOST_OUTAGES = 3  # guests in a row that VMAPI fails, before it is left in peace


@dataclass
class Update:
    """`state` is planned, submitted (its job's end was not seen), updated, current or failed."""

    vm: str
    changes: list[Change]
    state: str = "planned"
    jobs: list[str] = field(default_factory=list)
    reason: Optional[str] = None


class Updater(NamedTuple):
    vmapi: Vmapi
    decide: Callable[[Guest], Rewrite]
    parallel: int
    job_timeout: float

    def run(self, updates: Sequence[Update]) -> Iterator[Update]:
        """Yields each update as it ends. One thread does it all, so a signal stops it at once."""
        waiting = list(enumerate(updates))[::-1]
        active: list[tuple[float, int, Iterator[float]]] = []
        outages = 0
        while waiting or active:
            while waiting and len(active) < self.parallel:
                index, update = waiting.pop()
                heapq.heappush(active, (time.monotonic(), index, self._steps(update)))
            due, index, steps = heapq.heappop(active)
            time.sleep(max(0.0, due - time.monotonic()))
            update = updates[index]
            try:
                pause = next(steps, None)
                outages = 0
            except WebError as error:
                pause, update.reason = None, str(error)
                if update.state != "submitted":
                    update.state = "failed"
                outages = outages + 1 if error.transient else 0
                if outages >= _MOST_OUTAGES or error.retry_after:
                    raise
            if pause is None:
                yield update
            else:
                heapq.heappush(active, (time.monotonic() + pause, index, steps))

    def _steps(self, update: Update) -> Iterator[float]:
        """One guest's update. It yields the seconds to wait whenever it must."""
        # A job under way is the owner's edit, which ours would undo, or an interrupted pass's.
        deadline = time.monotonic() + min(_TIMEOUT, self.job_timeout)
        while jobs := self.vmapi.unfinished_updates(update.vm):
            if time.monotonic() >= deadline or not (yield from self._wait(jobs[0], deadline)):
                update.state, update.reason = "failed", f"busy with job {jobs[0]}"
                return
        guest = self.vmapi.guest(update.vm)
        fix = self.decide(guest)
        if not fix.changes:
            update.state = "current"
            return
        if not set(fix.changes) <= set(update.changes):
            # Whoever wrote it may have known more than our list of volumes does.
            update.state, update.reason = "failed", "its list changed during the pass; run again"
            return
        update.changes = fix.changes
        # The owner's key goes first, straight after the read, as the owner may edit it any time.
        owners = {key: text for key, text in fix.texts.items() if key == OWNER_KEY}
        platforms = {key: text for key, text in fix.texts.items() if key != OWNER_KEY}
        for texts in filter(None, (owners, platforms)):
            update.jobs.append(self.vmapi.merge(update.vm, texts))
            update.state = "submitted"
        deadline = time.monotonic() + self.job_timeout
        for job in update.jobs:
            result = yield from self._wait(job, deadline)
            if result is None:
                update.reason = f"job {job} has not ended after {self.job_timeout:g} s"
                return
            if result != "succeeded":
                update.state, update.reason = "failed", f"job {job} {result}"
                return
        update.state = "updated"

    def _wait(self, job: str, deadline: float) -> Generator[float, None, Optional[str]]:
        for polls in itertools.count(1):
            yield min(doubling(polls, 0.25, 4), deadline - time.monotonic())
            result = self.vmapi.job_result(job)
            if result or time.monotonic() >= deadline:
                break
        return result
