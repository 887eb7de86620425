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
from itertools import islice
from typing import Callable, Optional, Union

from cachetools import LRUCache

from guestinit.errors import GuestinitError
from guestinit.runtime.terminal import is_terminal, printable

log = logging.getLogger(__name__)

ERASE_LINE = "\r\x1b[K"
_LONGEST_LINE = 2000
_FIRST_SUMMARY = 900
_RAREST_SUMMARY = 86400
_LINES_AN_HOUR = 6  # about one subject, however its error flaps or changes
_MOST_SUBJECTS = 4096
_PRIORITIES = {"INFO": syslog.LOG_INFO, "WARNING": syslog.LOG_WARNING}


def setup(daemon: bool) -> None:
    """Sends the log to the journal, to syslog or to plain stderr, whichever somebody can read."""
    handler: logging.Handler = logging.StreamHandler()
    if _identity(2) == os.environ.get("JOURNAL_STREAM"):
        layout = "<{priority}>{text}"
    elif daemon and (sys.stderr is None or _identity(2) == _identity(os.devnull)):
        handler, layout = _Syslog(), "{text}"
    elif daemon:
        layout = "{time} {level}: {text}"
    else:
        # On a terminal, a line of progress may be in the way.
        layout = (ERASE_LINE if is_terminal(sys.stderr) else "") + "guestinit: {text}"
    handler.setFormatter(_OneLine(layout))
    logging.raiseExceptions = False
    logging.basicConfig(handlers=[handler], level=logging.ERROR, force=True)
    logging.getLogger("guestinit").setLevel(logging.INFO)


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
        self._known: LRUCache[str, _Complaint] = LRUCache(_MOST_SUBJECTS)

    def update(self, current: Mapping[str, str]) -> None:
        """`current` holds every subject that is failing now, with its message."""
        now = self._clock()
        for subject, known in [each for each in self._known.items() if each[0] not in current]:
            if known.told is not None and known.since is not None:
                log.info("%s: recovered after %s", subject, span(now - known.since))
            known.told = known.since = None
        for subject, message in islice(current.items(), _MOST_SUBJECTS):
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
            priority=_PRIORITIES.get(record.levelname, syslog.LOG_ERR),
            time=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created)),
            level=record.levelname.lower(),
            text=printable(text[:_LONGEST_LINE]),
        )
        if record.exc_info and os.environ.get("GUESTINIT_DEBUG"):
            line += "\n" + self.formatException(record.exc_info)
        return line


class _Syslog(logging.Handler):
    """Through the C library, since illumos's /dev/log is not a socket."""

    def __init__(self) -> None:
        super().__init__()
        syslog.openlog("guestinit", syslog.LOG_PID, syslog.LOG_DAEMON)

    def emit(self, record: logging.LogRecord) -> None:
        syslog.syslog(_PRIORITIES.get(record.levelname, syslog.LOG_ERR), self.format(record))


def _identity(file: Union[int, str]) -> str:
    """As systemd names the journal's stream. A closed descriptor is as good as /dev/null."""
    try:
        return "{0.st_dev}:{0.st_ino}".format(os.stat(file))
    except OSError:
        return _identity(os.devnull) if file != os.devnull else ""
