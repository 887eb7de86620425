"""A source's last good answer and latest attempt, as the guest's processes share them."""

import os
import time
from collections.abc import Mapping
from typing import Any, NamedTuple, Optional

from guestinit.config import Config
from guestinit.model import Machine
from guestinit.runtime.store import Store
from guestinit.sources import saved
from guestinit.sources.schedule import Attempt


class Answer(NamedTuple):
    values: Mapping[str, str] = {}  # the last good one of each key
    faults: Mapping[str, str] = {}  # why a key's latest was refused
    read: frozenset[str] = frozenset()  # the keys that have been read in this boot


class Record(NamedTuple):
    answer: Answer = Answer()
    attempt: Optional[Attempt] = None  # the latest of this boot
    answered: Optional[float] = None  # when the latest good one ended
    error: Optional[str] = None

    def is_newer_than(self, other: "Record") -> bool:
        if self.attempt is None:
            return False
        return other.attempt is None or self.attempt.ended > other.attempt.ended


class Archive:
    """The whole record goes to `run_dir`. Only values outlive the boot, written as they change."""

    def __init__(self, source: str, config: Config, machine: Machine) -> None:
        self._lasting = Store(config.state_dir, machine.identity)
        self._current = Store(config.run_dir, f"{machine.identity} {machine.boot}", durable=False)
        self._values = f"{source}.json"
        self._record = f"{source}.latest"

    def version(self) -> object:
        """Cheap, and different after every `save`."""
        try:
            status = os.stat(self._current.folder / self._record)
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    def load(self) -> Record:
        return self._current.read(self._record, _decode) or Record(Answer(self._kept() or {}))

    def save(self, record: Record, attempt: Attempt) -> None:
        answer = record.answer
        if not attempt.failures and answer.values != self._kept():
            self._lasting.write(self._values, {"values": answer.values}, public=True)
        fields = {
            "values": answer.values,
            "faults": answer.faults,
            "read": sorted(answer.read),
            "attempt": saved.attempt_fields(attempt),
            "answered": record.answered,
            "error": record.error,
        }
        self._current.write(self._record, fields, public=True)

    def _kept(self) -> Optional[dict[str, str]]:
        return self._lasting.read(self._values, lambda fields: saved.texts(fields["values"]))


def _decode(fields: Any) -> Record:
    read = frozenset(map(saved.text, fields["read"]))
    return Record(
        Answer(saved.texts(fields["values"]), saved.texts(fields["faults"]), read),
        saved.attempt(fields["attempt"], time.monotonic()),
        None if fields["answered"] is None else saved.number(fields["answered"]),
        None if fields["error"] is None else saved.text(fields["error"]),
    )
