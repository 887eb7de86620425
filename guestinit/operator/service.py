"""Pass after pass, logging only what changes."""

import logging
import random
import time
from typing import Callable, NoReturn

from guestinit.operator.sync import Options, Report, sync
from guestinit.runtime.backoff import doubling
from guestinit.runtime.logs import Complaints

log = logging.getLogger(__name__)


def serve(options: Options, interval: float, on_pass: Callable[[Report], None]) -> NoReturn:
    complaints = Complaints()
    troubles: dict[str, str] = {}
    failures = 0
    while True:
        report = Report()
        try:
            sync(options, report)
        finally:
            _log_changes(report)
        # A pass that broke off says nothing of the guests that it did not reach.
        troubles = {**(troubles if report.error else {}), **_troubles(report)}
        complaints.update(troubles)
        on_pass(report)
        failures = failures + 1 if report.error else 0
        time.sleep(rest(interval, failures, report.retry_after or 0))


def rest(interval: float, failures: int, retry_after: float) -> float:
    """Seconds until the next pass."""
    longest = doubling(failures + 1, interval, 16 * interval)
    return max(retry_after, random.uniform(interval, 1.1 * longest))


def _log_changes(report: Report) -> None:
    for update in report.updates:
        for change in update.changes if update.state == "updated" else ():
            log.info("%s: %s", update.vm, change)


def _troubles(report: Report) -> dict[str, str]:
    found = {"sync": report.error} if report.error else {}
    found.update({problem.subject: problem.message for problem in report.problems})
    for update in report.updates:
        if update.reason:
            found[update.vm] = update.reason
        elif report.dry_run:
            found[update.vm] = "out of date: " + "; ".join(map(str, update.changes))
    return found
