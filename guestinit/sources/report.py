"""How the sources are doing, for `status` and metrics."""

import math
import time
from collections.abc import Mapping
from typing import NamedTuple, Optional

from guestinit.sources.budget import Purpose
from guestinit.sources.feed import Feed


class SourceReport(NamedTuple):
    fetches: int  # by this process, as are the errors
    errors: int
    error: Optional[str]  # the current one


class MetadataReport(NamedTuple):
    age: Optional[float] = None  # seconds since this boot's last good fetch
    budget: Optional[int] = None
    error: Optional[str] = None
    next_fetch: Optional[float] = None  # seconds
    sources: Mapping[str, SourceReport] = {}


def report_on(
    feed: Feed, trouble: Optional[float], sources: Mapping[str, SourceReport]
) -> MetadataReport:
    now, record = time.monotonic(), feed.record
    due = feed.schedule.next(trouble)
    return MetadataReport(
        age=None if record.answered is None else max(0.0, now - record.answered),
        budget=feed.ledger.balance(),
        error=record.error or next(iter(record.answer.faults.values()), None),
        next_fetch=feed.ledger.wait(Purpose.COMMAND) if due == math.inf else max(0.0, due - now),
        sources=sources,
    )
