"""The history of changes: one JSON object a line, in two files of bounded size."""

import contextlib
import json
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Optional

from guestinit.runtime.logs import span
from guestinit.runtime.store import WRONG_SHAPE

log = logging.getLogger(__name__)

FORMAT = 1
FILES = ("events.jsonl", "events.1.jsonl")
MOST_BYTES = 256 * 1024  # in each of the two files
_LONGEST_TEXT = 1000
_POLL = 0.5

Event = dict[str, Any]


def describe(event: Mapping[str, Any]) -> str:
    stall = "" if event["stalled"] is None else f" (I/O stalled for {span(event['stalled'])})"
    why = f": {event['why']}" if event["why"] else ""
    return f"{event['subject']}: {event['kind']}{why}{stall}"


class Events:
    """Anybody may read them. Those of another machine, as in a captured image, are skipped."""

    def __init__(self, state_dir: Path, owner: str, logged: bool = True) -> None:
        self._newer, self._older = (state_dir / name for name in FILES)
        self._owner = owner
        self._logged = logged
        self._lock = threading.Lock()

    def add(
        self, kind: str, subject: str, why: str, stalled: Optional[float] = None, **fields: object
    ) -> None:
        """Logs the change too. A disk that will not take it never stops the agent."""
        event = {
            **fields,
            "format": FORMAT,
            "owner": self._owner,
            "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            "kind": kind,
            "subject": subject[:_LONGEST_TEXT],
            "why": why[:_LONGEST_TEXT],
            "stalled": None if stalled is None else round(stalled, 2),
        }
        if self._logged:
            log.info("%s", describe(event))
        with self._lock, contextlib.suppress(OSError, ValueError, TypeError):
            self._append(json.dumps(event, default=str, allow_nan=False).encode() + b"\n")

    def read(self, last: Optional[int] = None) -> list[Event]:
        """Oldest first. Raises OSError if they are there but cannot be read."""
        return list(deque(self._parse(self._lines()), last))

    def follow(self, last: Optional[int] = None) -> Iterator[Event]:
        """The `last` ones so far, or all, and then each new one, for ever."""
        yield from deque(self._parse(seen := self._lines()), last)
        while True:
            time.sleep(_POLL)
            if (lines := self._lines()) != seen:
                yield from self._parse(lines[_overlap(seen, lines) :])
                seen = lines

    def _append(self, line: bytes) -> None:
        self._newer.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            if self._newer.stat().st_size + len(line) > MOST_BYTES:
                self._newer.replace(self._older)
        descriptor = os.open(
            self._newer, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o644
        )
        with open(descriptor, "ab", buffering=0) as file:
            os.fchmod(descriptor, 0o644)
            # A line that a crash cut short must not take this one with it.
            size = os.fstat(descriptor).st_size
            is_torn = size and os.pread(descriptor, 1, size - 1) != b"\n"
            file.write(b"\n" + line if is_torn else line)

    def _lines(self) -> list[bytes]:
        older = _whole_lines(self._older)
        newer = _whole_lines(self._newer)
        rotated = _whole_lines(self._older)
        return older + newer if rotated == older else rotated + _whole_lines(self._newer)

    def _parse(self, lines: Iterable[bytes]) -> Iterator[Event]:
        for line in lines:
            try:
                event = json.loads(line)
                is_ours = (event["format"], event.pop("owner")) == (FORMAT, self._owner)
                is_whole = all(isinstance(event[k], str) for k in ("time", "kind", "subject"))
                describe(event)
            except WRONG_SHAPE:
                continue
            if is_ours and is_whole:
                yield event


def _whole_lines(path: Path) -> list[bytes]:
    try:
        with path.open("rb") as file:
            return file.read(2 * MOST_BYTES).split(b"\n")[:-1]
    except FileNotFoundError:
        return []


def _overlap(seen: list[bytes], lines: list[bytes]) -> int:
    """How many of `lines` the end of `seen` already holds."""
    for start, line in enumerate(seen):
        if lines[:1] == [line] and seen[start:] == lines[: len(seen) - start]:
            return len(seen) - start
    return 0
