"""A service that is read in whole fetches: scheduled, paid for, shared and remembered."""

import time
from abc import ABC, abstractmethod
from concurrent.futures import Future
from random import Random
from typing import Optional, Union

from guestinit.config import Config
from guestinit.errors import GuestinitError
from guestinit.model import Machine
from guestinit.runtime.jobs import Jobs
from guestinit.runtime.locks import locked
from guestinit.sources.budget import Limit, Purpose
from guestinit.sources.ledger import Ledger
from guestinit.sources.record import Answer, Archive, Record
from guestinit.sources.schedule import Attempt, Pace, Schedule

SHARE_TIMEOUT = 12.0  # for another process's fetch; a stopped one must not stop ours
MAX_RETRY_AFTER = 3600.0
RETRY_AFTER_FAULT = 2.0  # of our own, such as a thread that could not be started

Outcome = Union[Record, float]  # or the seconds for which the fetch is put off


class Feed(ABC):
    def __init__(
        self, source: str, limit: Limit, pace: Pace, config: Config, machine: Machine, jobs: Jobs
    ) -> None:
        self.source = source
        self.ledger = Ledger(source, limit, config, machine)
        self.schedule = Schedule(pace, Random())
        self.put_off = False  # the latest look was refused, so the cache is all there is
        self.fetches = 0
        self.errors = 0
        self._folders = (config.state_dir, config.run_dir)
        self._jobs = jobs
        self._archive = Archive(source, config, machine)
        self._version = self._archive.version()
        self.record = self._archive.load()
        if self.record.attempt:
            self.schedule.attempted(self.record.attempt)

    @abstractmethod
    def read(self, earlier: Answer, purpose: Purpose) -> Answer:
        """One fetch, on a worker thread."""

    def obstacle(self) -> Optional[OSError]:
        """What would stop a fetch before it reached the service, and so costs nothing."""
        return None

    def unfinished(self, answer: Answer) -> bool:
        """Whether there was more to read than one fetch may ask for."""
        return False

    @property
    def running(self) -> bool:
        return self.source in self._jobs

    def poll(self, trouble: Optional[float]) -> bool:
        """Starts a fetch if one is due. True if another process has made one."""
        if self.running:
            return False
        known = self.record
        version = self._archive.version()
        if version != self._version:
            self._version = version
            self._adopt(self._archive.load())
        now = time.monotonic()
        purpose = self.schedule.due(now, trouble)
        if purpose:
            record = self.record
            self._jobs.start(
                self.source,
                lambda: self._fetch(record, purpose, now),
                lambda outcome: self._finish(outcome, purpose, now),
            )
        return self.record is not known

    def _finish(self, future: "Future[Outcome]", purpose: Purpose, asked: float) -> None:
        outcome, now = (
            RETRY_AFTER_FAULT if future.exception() else future.result(),
            time.monotonic(),
        )
        if not isinstance(outcome, Record):
            self.put_off = True
            self.schedule.refused(purpose, now, outcome)
            return
        self._adopt(outcome)
        self.schedule.settle(asked)
        if not outcome.error and self.unfinished(outcome.answer):
            self.schedule.ask(purpose, now)

    def _adopt(self, record: Record) -> None:
        if record.attempt is None or not record.is_newer_than(self.record):
            return
        self.record, self.put_off = record, False
        self.schedule.attempted(record.attempt)

    # On the worker thread

    def _fetch(self, known: Record, purpose: Purpose, asked: float) -> Outcome:
        with locked(self._folders, f"{self.source}.lock", SHARE_TIMEOUT):
            latest = self._archive.load()
            if latest.attempt and latest.attempt.ended >= asked:
                return latest
            if latest.is_newer_than(known):
                known = latest
            started = time.monotonic()
            obstacle = self.obstacle()
            if isinstance(obstacle, PermissionError) and known.answered is not None:
                return self.schedule.pace.longest  # not root: root's answer is the best there is
            if obstacle:
                attempt = Attempt(purpose, started, started, failures=1)
                record = known._replace(attempt=attempt, error=str(obstacle))
                if record.error != latest.error:
                    self._archive.save(record, attempt)
                return record
            return self.ledger.draw(purpose) or self._request(known, purpose, started)

    def _request(self, known: Record, purpose: Purpose, started: float) -> Record:
        self.fetches += 1
        try:
            answer = self.read(known.answer, purpose)
        except Exception as error:
            self.errors += 1
            failures = known.attempt.failures + 1 if known.attempt else 1
            delay = min(getattr(error, "retry_after", None) or 0, MAX_RETRY_AFTER)
            attempt = Attempt(purpose, started, time.monotonic(), failures, delay)
            expected = isinstance(error, GuestinitError)
            message = str(error) if expected else f"{self.source}: unexpected {error!r}"
            record = known._replace(attempt=attempt, error=message)
        else:
            attempt = Attempt(purpose, started, time.monotonic())
            record = Record(answer, attempt, answered=attempt.ended)
        self._archive.save(record, attempt)
        return record
