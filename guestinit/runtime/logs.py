"""Where log lines go, and how a lasting error is kept from filling the log."""

import logging
import os
import re
import sys
import syslog
import time
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Callable, Optional

from guestinit.errors import GuestinitError
from guestinit.runtime.terminal import printable

log = logging.getLogger(__name__)

ERASE_LINE = "\r\x1b[K"
_LONGEST_LINE = 2000
_FIRST_SUMMARY = 900
_RAREST_SUMMARY = 86400
_LINES_AN_HOUR = 6  # about one subject, however its error flaps or changes
_MOST_SUBJECTS = 4096


def setup(daemon: bool) -> None:
    """Sends the log to the journal, to syslog or to plain stderr, whichever somebody can read."""
    handler: logging.Handler = logging.StreamHandler()
    if _stderr_is_journal():
        layout = "<{priority}>{text}"
    elif daemon and _stderr_goes_nowhere():
        handler, layout = _Syslog(), "{text}"
    elif daemon:
        layout = "{time} {level}: {text}"
    else:
        # On a terminal, a line of progress may be in the way.
        layout = (ERASE_LINE if stderr_is_terminal() else "") + "guestinit: {text}"
    handler.setFormatter(_OneLine(layout))
    logging.raiseExceptions = False
    logging.basicConfig(handlers=[handler], level=logging.ERROR, force=True)
    logging.getLogger("guestinit").setLevel(logging.DEBUG if debugging() else logging.INFO)


def debugging() -> bool:
    return bool(os.environ.get("GUESTINIT_DEBUG"))


def stderr_is_terminal() -> bool:
    return bool(sys.stderr and sys.stderr.isatty()) and os.environ.get("TERM") != "dumb"


def span(seconds: float) -> str:
    """A length of time, no more exact than a reader needs."""
    for size, unit in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"


def describe(error: BaseException) -> str:
    """An unforeseen exception on one line, with enough to find it by."""
    frames = traceback.extract_tb(error.__traceback__)
    place = f" ({os.path.basename(frames[-1].filename)}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def cause(error: BaseException) -> str:
    return str(error) if isinstance(error, GuestinitError) else describe(error)


@dataclass
class _Complaint:
    hour_ends: float
    lines: int = 0  # logged in this hour
    told: Optional[str] = None  # the error that the log now shows
    since: Optional[float] = None
    summary_due: float = 0


class Complaints:
    """Logs each subject's error once, then rare summaries, then its recovery."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._known: dict[str, _Complaint] = {}

    def update(self, current: Mapping[str, str]) -> None:
        """`current` holds every subject that is failing now, with its message."""
        now = self._clock()
        for subject in [subject for subject in self._known if subject not in current]:
            self._recover(subject, now)
        for subject, message in current.items():
            if subject in self._known or len(self._known) < _MOST_SUBJECTS:
                self._complain(subject, message, now)

    def _complain(self, subject: str, message: str, now: float) -> None:
        known = self._known.setdefault(subject, _Complaint(now + 3600))
        if now >= known.hour_ends:
            known.hour_ends, known.lines = now + 3600, 0
        if known.since is None:
            known.since, known.summary_due = now, now + _FIRST_SUMMARY
        # "Silent for 9 s" and "silent for 10 s" are the same error.
        gist = re.sub(r"[\d.]+ ?(s|min|h|days)\b", "", message[:_LONGEST_LINE])
        line = message if re.match(rf"{re.escape(subject)}\b", message) else f"{subject}: {message}"
        if gist != known.told and known.lines < _LINES_AN_HOUR:
            known.lines += 1
            log.warning("%s", line)
        elif now >= known.summary_due:
            known.summary_due = now + min(3 * (now - known.since), _RAREST_SUMMARY)
            log.warning("%s (still, after %s)", line, span(now - known.since))
        else:
            return
        known.told = gist

    def _recover(self, subject: str, now: float) -> None:
        known = self._known[subject]
        if known.told is not None and known.since is not None:
            log.info("%s: recovered after %s", subject, span(now - known.since))
        known.told = known.since = None
        if now >= known.hour_ends or len(self._known) >= _MOST_SUBJECTS:
            del self._known[subject]


class _OneLine(logging.Formatter):
    def __init__(self, layout: str) -> None:
        super().__init__()
        self._layout = layout

    def format(self, record: logging.LogRecord) -> str:
        text = record.getMessage()
        error = record.exc_info[1] if record.exc_info else None
        if error:
            text += f": {describe(error)}"
        line = self._layout.format(
            priority=_priority(record),
            time=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created)),
            level=record.levelname.lower(),
            text=printable(text[:_LONGEST_LINE]),
        )
        if record.exc_info and debugging():
            line += "\n" + self.formatException(record.exc_info)
        return line


class _Syslog(logging.Handler):
    """Through the C library, since illumos's /dev/log is not a socket."""

    def __init__(self) -> None:
        super().__init__()
        syslog.openlog("guestinit", syslog.LOG_PID, syslog.LOG_DAEMON)

    def emit(self, record: logging.LogRecord) -> None:
        syslog.syslog(_priority(record), self.format(record))


def _priority(record: logging.LogRecord) -> int:
    ladder = (
        (logging.ERROR, syslog.LOG_ERR),
        (logging.WARNING, syslog.LOG_WARNING),
        (logging.INFO, syslog.LOG_INFO),
    )
    return next((rank for level, rank in ladder if record.levelno >= level), syslog.LOG_DEBUG)


def _stderr_is_journal() -> bool:
    try:
        stream = os.fstat(2)
    except OSError:
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


def _stderr_goes_nowhere() -> bool:
    try:
        return sys.stderr is None or os.path.samestat(os.fstat(2), os.stat(os.devnull))
    except OSError:
        return True
