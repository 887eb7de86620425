"""A service that is read in whole fetches: scheduled, paid for, shared and remembered."""

import time
from abc import ABC, abstractmethod
from concurrent.futures import Future
from functools import partial
from random import Random
from typing import Optional

from guestinit.config import Config
from guestinit.errors import GuestinitError
from guestinit.model import Machine
from guestinit.runtime.jobs import Jobs
from guestinit.runtime.locks import locked
from guestinit.runtime.logs import cause
from guestinit.sources.budget import Limit, Purpose
from guestinit.sources.ledger import Ledger
from guestinit.sources.record import Archive, Record
from guestinit.sources.schedule import Attempt, Pace, Schedule

SHARE_TIMEOUT = 12.0  # for another process's fetch; a stopped one must not stop ours
RETRY_AFTER_FAULT = 2.0  # of our own, such as a thread that could not be started


class FetchError(GuestinitError):
    def __init__(self, message: str, retry_after: Optional[float] = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after  # the delay that the service asked for


class PutOffError(Exception):
    """The fetch was not made. The argument is the seconds until it is worth trying again."""


class Feed(ABC):
    stem = ""  # of its files' names, if that is not the source's
    is_strict = True  # whether its budget must outlast a power cut

    def __init__(
        self, source: str, limit: Limit, pace: Pace, config: Config, machine: Machine, jobs: Jobs
    ) -> None:
        self.source = source
        self.ledger = Ledger(source, limit, config, machine, self.is_strict)
        self.schedule = Schedule(pace, Random())
        self.trouble: Optional[float] = None  # the start of the latest that a fetch could cure
        self.put_off = False  # the latest fetch was refused, so the cache is all there is
        self.fetches = self.errors = 0
        self._folders = (config.state_dir, config.run_dir)
        self._jobs = jobs
        self._archive = Archive(self.stem or source, config, machine)
        self._version = self._archive.version()
        self.record = self._early = self._archive.load()
        if self.record.attempt:
            self.schedule.attempted(self.record.attempt)

    @abstractmethod
    def read(self, earlier: Record, purpose: Purpose) -> Record:
        """One fetch, on a worker thread. It must `pay` before it asks."""

    def unfinished(self, record: Record) -> bool:
        """Whether there was more to read than one fetch could."""
        return False

    @property
    def running(self) -> bool:
        return self in self._jobs.running("fetch")

    def poll(self) -> bool:
        """Starts a fetch if one is due. True if there is a new record."""
        if self.running:
            return self._adopt(self._early)
        is_new = False
        if self._version != (version := self._archive.version()):  # another process has fetched
            self._version = version
            if is_new := self._adopt(self._archive.load()):
                self._go_on(Purpose.RECOVERY)
        if purpose := self.schedule.due(now := time.monotonic(), self.trouble):
            work = partial(self._fetch, self.record, purpose, now)
            self._jobs.start("fetch", self, work, partial(self._finish, purpose, now))
        return is_new

    def _finish(self, purpose: Purpose, asked: float, outcome: "Future[Record]") -> bool:
        """False if it was heard early, or a routine fetch has only confirmed what was known."""
        if error := outcome.exception():
            wait = error.args[0] if isinstance(error, PutOffError) else RETRY_AFTER_FAULT
            self.put_off = True
            self.schedule.refused(purpose, time.monotonic(), wait)
            return True
        before, record = self._gist(), outcome.result()
        is_awaited = purpose is not Purpose.ROUTINE and record is not self.record
        self._adopt(record)
        self.schedule.settle(asked)
        self._go_on(purpose)
        return is_awaited or self.unfinished(self.record) or self._gist() != before

    def _gist(self) -> object:
        record = self.record
        return record.values, record.faults, {*record.lifetimes}, record.error, self.put_off

    def _go_on(self, purpose: Purpose) -> None:
        if self.unfinished(self.record) and not self.record.error:
            self.schedule.ask(purpose, time.monotonic())

    def _adopt(self, record: Record) -> bool:
        if not (record.attempt and record.is_newer_than(self.record)):
            return False
        self.record, self.put_off = record, False
        self.schedule.attempted(record.attempt)
        return True

    # On the worker thread

    def pay(self, purpose: Purpose, cost: float = 1) -> None:
        if wait := self.ledger.draw(purpose, cost):
            raise PutOffError(wait)
        self.fetches += 1

    def _fetch(self, known: Record, purpose: Purpose, asked: float) -> Record:
        with locked(self._folders, f"{self.source}.lock", SHARE_TIMEOUT):
            latest = self._archive.load()
            if latest.attempt and latest.attempt.ended >= asked:
                return latest
            record = self._attempt(latest if latest.is_newer_than(known) else known, purpose, asked)
            if record.values != known.values:  # a move must not wait for the disk
                self._early = record
                self._jobs.wake()
            self._archive.save(record)
            self._version = self._archive.version()
            return record

    def _attempt(self, known: Record, purpose: Purpose, asked: float) -> Record:
        try:
            record, delay = self.read(known._replace(error=None), purpose), None
        except PutOffError:
            raise
        except Exception as error:
            record, delay = known._replace(error=cause(error)), getattr(error, "retry_after", None)
        ended = time.monotonic()
        if record.error:
            self.errors += 1
            failures = known.attempt.failures + 1 if known.attempt else 1
            return record._replace(attempt=Attempt(purpose, asked, ended, failures, delay or 0))
        ttl = min(
            (max(each.expires - ended, 0) for each in record.lifetimes.values()), default=None
        )
        return record._replace(attempt=Attempt(purpose, asked, ended, ttl=ttl), answered=ended)
