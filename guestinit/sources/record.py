"""A source's last good answer and latest attempt, as the guest's processes share them.

A record is stored as it is, and what it holds by position. So `Lifetime`, `Attempt`, `History` and
`Sighting` gain fields only at the end, with defaults.
"""

import os
import time
from collections.abc import Mapping
from typing import NamedTuple, Optional

from guestinit.config import Config
from guestinit.model import Machine
from guestinit.runtime.store import Store
from guestinit.sources.dns.rotation import History
from guestinit.sources.schedule import Attempt


class Lifetime(NamedTuple):
    asked: float
    expires: float


class Record(NamedTuple):
    values: Mapping[str, str]  # the last good one of each key
    faults: Mapping[str, str] = {}  # why a key's latest was refused
    read: frozenset[str] = frozenset()  # the keys that have been read in this boot
    lifetimes: Mapping[str, Lifetime] = {}  # of the keys that have a TTL
    histories: Mapping[str, History] = {}  # of the keys that are names
    attempt: Optional[Attempt] = None  # the latest of this boot
    answered: Optional[float] = None  # when the latest good one ended
    error: Optional[str] = None

    def is_newer_than(self, other: "Record") -> bool:
        if self.attempt is None:
            return False
        return other.attempt is None or self.attempt.ended > other.attempt.ended


class Archive:
    """The whole record goes to `run_dir`. Only values outlive the boot, written as they change."""

    def __init__(self, stem: str, config: Config, machine: Machine) -> None:
        self._lasting = Store(config.state_dir, machine.identity, durable=True)
        self._current = Store(config.run_dir, f"{machine.identity} {machine.boot}")
        self._values, self._record = f"{stem}.json", f"{stem}.latest"

    def version(self) -> object:
        """Cheap, and different after every `save`."""
        try:
            status = os.stat(self._current.folder / self._record)
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    def load(self) -> Record:
        latest = self._current.read(self._record, Record)
        # A time in the future would put off every fetch.
        if latest and latest.attempt and latest.attempt.ended <= time.monotonic():
            return latest
        return self._lasting.read(self._values, Record) or Record({})

    def save(self, record: Record) -> None:
        if not record.error:
            self._lasting.write(self._values, {"values": record.values})
        self._current.write(self._record, record)
