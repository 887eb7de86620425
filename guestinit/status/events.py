"""The history of changes: one JSON object a line, in two files of bounded size."""

import contextlib
import json
import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Optional

from cachetools import TTLCache

from guestinit.runtime.logs import span
from guestinit.runtime.store import WRONG_SHAPE

log = logging.getLogger(__name__)

FORMAT = 1
FILES = ("events.jsonl", "events.1.jsonl")
MOST_BYTES = 256 * 1024  # in each of the two files
_LONGEST_TEXT = 1000
_POLL = 0.5

_FOLDED_AFTER = 3  # like events, with no long gap between them
_FOLDED_FOR, _FORGOTTEN_AFTER = 300, 900  # seconds
# The daemon logs these for as long as they last, with their next steps.
_LOGGED_AS_WARNINGS = ("unreachable", "refused", "blocked", "stale", "stranded", "lost")

Event = dict[str, Any]
_Key = tuple[str, str, str]


def timestamp() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def describe(event: Mapping[str, Any]) -> str:
    stall = "" if event["stalled"] is None else f" (I/O stalled for {span(event['stalled'])})"
    why = f": {event['why']}" if event["why"] else ""
    times = f" ({event['repeats']} times)" if event.get("repeats", 1) > 1 else ""
    return f"{event['subject']}: {event['kind']}{times}{why}{stall}"


class Events:
    """Anybody may read them. Those of another machine, as in a captured image, are skipped."""

    def __init__(self, state_dir: Path, owner: str, logged: bool = True) -> None:
        self._newer, self._older = (state_dir / name for name in FILES)
        self._owner = owner
        self._logged = logged
        self._lock = threading.Lock()
        self._counts: TTLCache[_Key, int] = TTLCache(4096, _FORGOTTEN_AFTER, time.monotonic)
        self._folded: dict[_Key, Event] = {}
        self._flush_due = math.inf
        self._held: Optional[list[Event]] = None

    def add(
        self, kind: str, subject: str, why: str, stalled: Optional[float] = None, **fields: object
    ) -> None:
        """Logs the change too. A disk that will not take it never stops the agent."""
        event: Event = {
            **fields,
            "format": FORMAT,
            "owner": self._owner,
            "time": timestamp(),
            "kind": kind,
            "subject": subject[:_LONGEST_TEXT],
            "why": why[:_LONGEST_TEXT],
            "stalled": None if stalled is None else round(stalled, 2),
        }
        with self._lock:
            if self._held is None:
                self._enter(event)
            else:
                self._held.append(event)

    def hold(self) -> None:
        """Keeps new ones in memory until the next `flush`."""
        with self._lock:
            self._held = self._held or []

    def flush(self, everything: bool = False) -> None:
        """Ends a hold, and writes the repeats that have been folded for long enough."""
        with self._lock:
            held, self._held = self._held or [], None
            for event in held:
                self._enter(event)
            if everything or time.monotonic() >= self._flush_due:
                self._write(self._take_folded())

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

    def _enter(self, event: Event) -> None:
        if self._logged and event["kind"] not in _LOGGED_AS_WARNINGS:
            log.info("%s", describe(event))
        key = event["subject"], event["kind"], str(event.get("address") or event["why"])
        self._counts[key] = count = self._counts.get(key, 0) + 1
        if count <= _FOLDED_AFTER:
            self._write([*self._take_folded(), event])
            return
        # Put last again, so that the history ends as things stand.
        repeats = self._folded.pop(key, {}).get("repeats", 0) + 1
        self._folded[key] = {**event, "repeats": repeats}
        self._flush_due = min(self._flush_due, time.monotonic() + _FOLDED_FOR)

    def _take_folded(self) -> list[Event]:
        folded, self._folded, self._flush_due = self._folded, {}, math.inf
        return [*folded.values()]

    def _write(self, events: Iterable[Event]) -> None:
        for event in events:
            with contextlib.suppress(OSError, ValueError, TypeError):
                self._append(json.dumps(event, default=str, allow_nan=False).encode() + b"\n")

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
