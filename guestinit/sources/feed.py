"""A service that is read in whole fetches: scheduled, paid for, shared and remembered."""

import time
from abc import ABC, abstractmethod
from concurrent.futures import Future
from functools import partial
from random import Random
from typing import Optional, Union

from guestinit.config import Config
from guestinit.errors import GuestinitError
from guestinit.model import Machine
from guestinit.runtime.jobs import Jobs
from guestinit.runtime.locks import locked
from guestinit.runtime.logs import cause
from guestinit.sources.budget import Limit, Purpose
from guestinit.sources.ledger import Ledger
from guestinit.sources.record import Answer, Archive, Record
from guestinit.sources.schedule import Attempt, Pace, Schedule

SHARE_TIMEOUT = 12.0  # for another process's fetch; a stopped one must not stop ours
RETRY_AFTER_FAULT = 2.0  # of our own, such as a thread that could not be started

Outcome = Union[Record, float]  # or the seconds for which the fetch is put off


class FetchError(GuestinitError):
    """`retry_after` is the delay that the service asked for. `answer` replaces the earlier one."""

    def __init__(
        self, message: str, retry_after: Optional[float] = None, answer: Optional[Answer] = None
    ) -> None:
        super().__init__(message)
        self.retry_after, self.answer = retry_after, answer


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
        self.fetches = 0
        self.errors = 0
        self._folders = (config.state_dir, config.run_dir)
        self._jobs = jobs
        self._archive = Archive(self.stem or source, config, machine)
        self._version = self._archive.version()
        self.record = self._early = self._load()
        if self.record.attempt:
            self.schedule.attempted(self.record.attempt)

    @abstractmethod
    def keys_due(self, earlier: Answer, purpose: Purpose) -> list[str]: ...

    @abstractmethod
    def read(self, keys: list[str], earlier: Answer) -> Answer:
        """One fetch, on a worker thread."""

    def cost(self, keys: list[str]) -> float:
        return 1

    def obstacle(self) -> Optional[OSError]:
        """What would stop a fetch before it reached the service, and so costs nothing."""
        return None

    def unfinished(self, answer: Answer) -> bool:
        """Whether there was more to read than one fetch could."""
        return False

    @property
    def running(self) -> bool:
        return self in self._jobs.running("fetch")

    def poll(self) -> bool:
        """Starts a fetch if one is due. True if there is a new record."""
        known, now = self.record, time.monotonic()
        if self.running:
            self._adopt(self._early)
            return self.record is not known
        if self._version != (version := self._archive.version()):
            self._version = version
            self._adopt(self._load())
            if self.record is not known:
                self._go_on(self.record, Purpose.RECOVERY)
        if purpose := self.schedule.due(now, self.trouble):
            work = partial(self._fetch, self.record, purpose, now)
            self._jobs.start("fetch", self, work, partial(self._finish, purpose, now))
        return self.record is not known

    def _load(self) -> Record:
        return self._archive.load() or Record()

    def _finish(self, purpose: Purpose, asked: float, future: "Future[Outcome]") -> bool:
        """False if it was heard early, or a routine fetch has only confirmed what was known."""
        before = self._gist()
        outcome = RETRY_AFTER_FAULT if future.exception() else future.result()
        if not isinstance(outcome, Record):
            self.put_off = True
            self.schedule.refused(purpose, time.monotonic(), outcome)
            return True
        is_awaited = purpose is not Purpose.ROUTINE and outcome is not self.record
        self._adopt(outcome)
        self.schedule.settle(asked)
        self._go_on(outcome, purpose)
        is_unfinished = self.unfinished(self.record.answer)
        return is_awaited or is_unfinished or self._gist() != before

    def _gist(self) -> object:
        answer, error = self.record.answer, self.record.error
        return *answer[:3], {*answer.lifetimes}, error, self.put_off

    def _go_on(self, record: Record, purpose: Purpose) -> None:
        if self.unfinished(record.answer) and not record.error:
            self.schedule.ask(purpose, time.monotonic())

    def _adopt(self, record: Record) -> None:
        if record.attempt and record.is_newer_than(self.record):
            self.record, self.put_off = record, False
            self.schedule.attempted(record.attempt)

    # On the worker thread

    def _fetch(self, known: Record, purpose: Purpose, asked: float) -> Outcome:
        with locked(self._folders, f"{self.source}.lock", SHARE_TIMEOUT):
            latest = self._load()
            if latest.attempt and latest.attempt.ended >= asked:
                return latest
            if latest.is_newer_than(known):
                known = latest
            obstacle = self.obstacle()
            if isinstance(obstacle, PermissionError) and known.answered is not None:
                return self.schedule.pace.longest  # not root: root's answer is the best there is
            if obstacle:
                attempt = Attempt(purpose, asked, time.monotonic(), failures=1)
                record = known._replace(attempt=attempt, error=str(obstacle))
                if record.error != latest.error:
                    self._archive.save(record)
                return record
            keys = self.keys_due(known.answer, purpose)
            if wait := self.ledger.draw(purpose, self.cost(keys)):
                return wait
            record = self._request(keys, known, purpose, asked)
            if record.answer.values != known.answer.values:  # a move must not wait for the disk
                self._early = record
                self._jobs.wake()
            self._archive.save(record)
            self._version = self._archive.version()
            return record

    def _request(self, keys: list[str], known: Record, purpose: Purpose, started: float) -> Record:
        self.fetches += 1
        try:
            answer = self.read(keys, known.answer)
        except Exception as error:
            self.errors += 1
            failure = error if isinstance(error, FetchError) else FetchError(cause(error))
            failures = known.attempt.failures + 1 if known.attempt else 1
            attempt = Attempt(
                purpose, started, time.monotonic(), failures, failure.retry_after or 0
            )
            return Record(failure.answer or known.answer, attempt, known.answered, str(failure))
        ended = time.monotonic()
        ttls = (max(lifetime.expires - ended, 0) for lifetime in answer.lifetimes.values())
        return Record(answer, Attempt(purpose, started, ended, ttl=min(ttls, default=None)), ended)
