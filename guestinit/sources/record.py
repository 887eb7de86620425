"""A source's last good answer and latest attempt, as the guest's processes share them."""

import os
import time
from collections.abc import Mapping
from typing import NamedTuple, Optional

from guestinit.config import Config
from guestinit.model import Machine
from guestinit.runtime.store import Store, recast
from guestinit.sources.budget import Purpose
from guestinit.sources.dns.rotation import History
from guestinit.sources.schedule import Attempt


class Lifetime(NamedTuple):
    asked: float
    expires: float


class Answer(NamedTuple):
    values: Mapping[str, str]  # the last good one of each key
    faults: Mapping[str, str] = {}  # why a key's latest was refused
    read: frozenset[str] = frozenset()  # the keys that have been read in this boot
    lifetimes: Mapping[str, Lifetime] = {}  # of the keys that have a TTL
    histories: Mapping[str, History] = {}  # of the keys that are names


class Record(NamedTuple):
    answer: Answer = Answer({})
    attempt: Optional[Attempt] = None  # the latest of this boot
    answered: Optional[float] = None  # when the latest good one ended
    error: Optional[str] = None

    def is_newer_than(self, other: "Record") -> bool:
        if self.attempt is None:
            return False
        return other.attempt is None or self.attempt.ended > other.attempt.ended


class _Attempt(NamedTuple):
    purpose: Purpose
    started: float
    ended: float
    failures: int
    retry_after: float
    ttl: Optional[float]


class _Sighting(NamedTuple):
    given: int
    answers: int
    missed: int
    is_foreign: bool


class _History(NamedTuple):
    sightings: Mapping[str, _Sighting]
    rotates: bool
    cached_until: float


class _Lifetime(NamedTuple):
    asked: float
    expires: float


class _Latest(NamedTuple):
    """The file in `run_dir`."""

    values: Mapping[str, str]
    faults: Mapping[str, str]
    read: frozenset[str]
    attempt: Optional[_Attempt]
    answered: Optional[float]
    error: Optional[str]
    lifetimes: Mapping[str, _Lifetime] = {}
    histories: Mapping[str, _History] = {}


class _Lasting(NamedTuple):
    """The file in `state_dir`."""

    values: Mapping[str, str]


class Archive:
    """The whole record goes to `run_dir`. Only values outlive the boot, written as they change."""

    def __init__(self, stem: str, config: Config, machine: Machine) -> None:
        self.lasting = Store(config.state_dir, machine.identity, durable=True)
        self.current = Store(config.run_dir, f"{machine.identity} {machine.boot}")
        self._values = f"{stem}.json"
        self._record = f"{stem}.latest"

    def version(self) -> object:
        """Cheap, and different after every `save`."""
        try:
            status = os.stat(self.current.folder / self._record)
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    def load(self) -> Optional[Record]:
        latest = self.current.read(self._record, _Latest)
        # A time in the future would put off every fetch.
        if latest and latest.attempt and latest.attempt.ended <= time.monotonic():
            return recast(latest, Record, answer=recast(latest, Answer))
        kept = self.lasting.read(self._values, _Lasting)
        return Record(Answer(kept.values)) if kept else None

    def save(self, record: Record) -> None:
        if not record.error:
            self.lasting.write(self._values, _Lasting(record.answer.values))
        self.current.write(self._record, recast(record.answer, _Latest, **record._asdict()))
