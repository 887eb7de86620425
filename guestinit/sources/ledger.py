"""A source's bucket on disk, shared by every process and every boot of one guest."""

import os
import time
from typing import Callable, Optional

from guestinit.config import Config
from guestinit.model import Machine
from guestinit.runtime.locks import locked
from guestinit.runtime.store import Store
from guestinit.sources import budget
from guestinit.sources.budget import Bucket, Limit, Purpose

_LOCK_TIMEOUT, LOCK_RETRY = 2, 0.25


class Ledger:
    """The balance lives in `state_dir`.

    Where that cannot be written it restarts with one fetch in `run_dir`, which still binds a
    crash loop, and failing that in memory. Of several balances the lowest counts.
    """

    def __init__(
        self,
        source: str,
        limit: Limit,
        config: Config,
        machine: Machine,
        durable: bool = True,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._name, self._spare = f"{source}.budget", f"{source}.budget.spare"
        self._limit = limit
        self._machine = machine
        self._clock = clock
        # The machine is checked here, because another's bucket is not a damaged one.
        self._state = Store(config.state_dir, "budget", durable)
        self._run = Store(config.run_dir, f"{machine.identity} {machine.boot}")
        self._memory: Optional[Bucket] = None
        # To each run of a command an old trouble is new, so a loop would spend a move's share.
        self.is_commands = False

    def balance(self) -> int:
        return int(self._read(self._clock())[0].tokens + budget.ROUNDING)

    def wait(self, purpose: Purpose) -> float:
        return budget.wait(self._read(self._clock())[0], self._limit, purpose)

    def draw(self, purpose: Purpose, cost: float = 1) -> float:
        """0 if the fetch is paid for, else the seconds until it is worth asking again."""
        purpose = Purpose.COMMAND if self.is_commands else purpose
        folders = (self._state.folder, self._run.folder)
        with locked(folders, f"{self._name}.lock", _LOCK_TIMEOUT) as won:
            if not won:
                return LOCK_RETRY
            now = self._clock()
            bucket, fallen_back, this_boot = self._read(now)
            wait = budget.wait(bucket, self._limit, purpose, cost)
            if wait and this_boot:
                return wait
            # A refused boot is recorded too, or a loop of short boots would never earn a token.
            after = bucket if wait else budget.spend(bucket, purpose, cost)
            if self._state.write(self._name, after):
                return wait
            if not fallen_back and bucket.tokens >= 1:
                wait, after = 0, budget.spend(budget.single(self._machine, now), purpose, cost)
            if not self._run.write(self._spare, after):
                self._memory = after
            return wait

    def _read(self, now: float) -> tuple[Bucket, bool, bool]:
        """The bucket, whether it has had to leave `state_dir`, and whether this boot wrote it."""
        spares = [each for each in (self._memory, self._load(self._run, self._spare, now)) if each]
        main = self._load(self._state, self._name, now)
        known = [*spares, main] if main else spares
        if not known:
            if os.path.lexists(self._state.folder / self._name):
                return budget.single(self._machine, now), False, False
            return budget.full(self._limit, self._machine, now), False, False
        credited = (budget.credit(each, self._limit, self._machine, now) for each in known)
        this_boot = any(each.boot == self._machine.boot and each.at <= now for each in known)
        return min(credited, key=lambda bucket: bucket.tokens), bool(spares), this_boot

    def _load(self, store: Store, name: str, now: float) -> Optional[Bucket]:
        stored = store.read(name, Bucket)
        if stored and stored.machine != self._machine.identity:
            return budget.full(self._limit, self._machine, now)
        return stored
