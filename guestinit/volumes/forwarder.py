"""Keeps `[follow.forward]` in the kernel, whether or not anything is mounted."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, Optional

from guestinit.brands.base import Brand
from guestinit.model import Forward, MountTable
from guestinit.nfs import portmapper
from guestinit.plan import forward
from guestinit.plan.forward import Fault, Line, Trouble
from guestinit.runtime import jobs, routes
from guestinit.runtime.backoff import next_beat
from guestinit.runtime.logs import cause
from guestinit.volumes.prober import IDLE_PROBE

_JOB = "forward"
_WHILE_SILENT = 2  # seconds between looks

_Choices = Mapping[str, tuple[str, ...]]  # by forwarded address


class _Look(NamedTuple):
    forward: Forward
    fault: Optional[Fault] = None
    is_answered: bool = False


class Forwarder:
    def __init__(
        self, brand: Brand, workers: jobs.Jobs, changed: Callable[[str, str, str], None]
    ) -> None:
        """`changed` is given an event's kind, subject and reason."""
        self.needy: dict[str, float] = {}  # those with no target that answers, and since when
        self._brand, self._jobs, self._changed = brand, workers, changed
        self._lines: Sequence[Line] = ()
        self._table = MountTable()
        self._choices: _Choices = {}
        self._looked_for: _Choices = {}
        self._looks: Mapping[str, _Look] = {}
        self._failure: Optional[Fault] = None if brand.forwarding else Fault(Trouble.UNABLE)
        self._look_due = self._apply_due = math.inf

    def follow(self, lines: Sequence[Line], table: MountTable) -> None:
        self._lines, self._table = lines, table
        self._choices = {line.address: forward.choices(line, table) for line in lines}

    def lines(self) -> list[Line]:
        faults = {address: look.fault for address, look in self._looks.items()}
        return [
            line._replace(fault=self._failure or faults.get(line.address)) for line in self._lines
        ]

    def renew(self) -> None:
        """The firewall may have lost them."""
        self._apply_due = 0

    def hurry(self) -> None:
        self._look_due = 0

    def is_awaited(self) -> bool:
        """Whether a first answer or a change is still to come."""
        is_pending = any(line.candidates.pending for line in self._lines)
        return bool(self._jobs.running(_JOB) or (is_pending and self._brand.forwarding))

    def next_due(self) -> float:
        is_needed = self._brand.forwarding and (self._lines or self._table.forwards)
        if not is_needed or self._jobs.running(_JOB):
            return math.inf
        return min(self._look_due, self._apply_due) if self._choices == self._looked_for else 0

    def keep(self) -> None:
        if self.next_due() <= (now := time.monotonic()):
            is_fresh = self._choices == self._looked_for and now < self._look_due
            self._looked_for, self._apply_due = self._choices, math.inf
            self._look_due = self._look_due if is_fresh else math.inf
            work = partial(self._apply, self._choices, self._looks if is_fresh else None)
            self._jobs.start(_JOB, None, work, partial(self._note, self._table.forwards))

    def _apply(
        self, choices: _Choices, looks: Optional[Mapping[str, _Look]]
    ) -> tuple[Mapping[str, _Look], Mapping[str, str]]:
        assert self._brand.forwarding
        if looks is None or looks.keys() != choices.keys():
            begun = {at: jobs.submit(partial(_look, at, some)) for at, some in choices.items()}
            looks = {address: look.result() for address, look in begun.items()}
        return looks, self._brand.forwarding({at: look.forward for at, look in looks.items()})

    def _note(
        self,
        before: Mapping[str, str],
        outcome: "Future[tuple[Mapping[str, _Look], Mapping[str, str]]]",
    ) -> bool:
        earlier, error, now = self.lines(), outcome.exception(), time.monotonic()
        self._failure = Fault(Trouble.FAILED, cause(error)) if error else None
        self._looks, after = ({}, before) if error else outcome.result()
        needy = (address for address, look in self._looks.items() if not look.is_answered)
        self.needy = {address: self.needy.get(address, now) for address in needy}
        period = _WHILE_SILENT if self.needy else IDLE_PROBE
        self._look_due = min(self._look_due, next_beat(now, period))
        for address in sorted({*before, *after}):
            if (target := after.get(address)) != before.get(address):
                way = f"new mounts go to {target}" if target else "new mounts wait for its name"
                self._changed("forwarded", address, "no longer" if target is None else way)
        return self.lines() != earlier


def _look(address: str, choices: Sequence[str]) -> _Look:
    """The first that answers, or else the first."""
    asked = {target: jobs.submit(partial(portmapper.all_ports, target)) for target in choices}
    target = next((each for each in choices if not asked[each].exception()), "")
    if target:
        look = _Look(Forward(target, asked[target].result()), is_answered=True)
    elif choices:
        silence = Fault(Trouble.SILENT, str(asked[choices[0]].exception()))
        look = _Look(Forward(choices[0]), silence)
    else:
        look = _Look(Forward(""))
    return look if routes.source_for(address) else look._replace(fault=Fault(Trouble.NO_ROUTE))
