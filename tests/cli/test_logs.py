import logging
import os
import subprocess
import sys

import pytest

from guestinit.runtime.logs import Complaints

DAY = 86400


@pytest.fixture
def day(caplog):
    """Runs a pass every ten seconds for a day, then a healthy one, and gives what was logged."""

    def run(errors_at):
        caplog.set_level(logging.INFO)
        now = 0
        complaints = Complaints(lambda: now)
        for now in range(0, DAY, 10):
            complaints.update(errors_at(now))
        complaints.update({})
        complaints.update({})
        return caplog.messages

    return run


def test_a_healthy_day_logs_nothing(day):
    assert day(lambda now: {}) == []


def test_a_constant_error_gives_one_line_rare_summaries_and_a_recovery(day):
    assert day(lambda now: {"data": f"silent for {now} s"}) == [
        "data: silent for 0 s",
        "data: silent for 900 s (still, after 15 min)",
        "data: silent for 3600 s (still, after 60 min)",
        "data: silent for 14400 s (still, after 4 h)",
        "data: silent for 57600 s (still, after 16 h)",
        "data: recovered after 24 h",
    ]


def test_a_different_error_is_news(day):
    lines = day(lambda now: {"data": f"192.0.2.{min(now, 10)} is silent"} if now < 60 else {})
    assert lines[:2] == ["data: 192.0.2.0 is silent", "data: 192.0.2.10 is silent"]
    assert len(lines) == 3


@pytest.mark.parametrize(
    "errors_at",
    [lambda now: {"dns": "timed out"} if now % 20 else {}, lambda now: {"dns": f"id {now:x}"}],
    ids=["flapping", "changing"],
)
def test_a_restless_error_cannot_fill_the_log(day, errors_at):
    lines = day(errors_at)
    assert 24 < len(lines) <= 24 * 12
    assert "recovered" in lines[-1]


LOGGING = """
import logging, syslog
from guestinit.runtime import logs
syslog.syslog = lambda priority, line: print("syslog", priority, line)
logs.setup(daemon=True)
log = logging.getLogger("guestinit.test")
log.debug("unseen")
log.info("moved")
log.warning("two\\nlines\\x1b[2J")
"""


def logged(stderr, **environment):
    environment = {**os.environ, "GUESTINIT_DEBUG": "", **environment}
    return subprocess.check_output(
        [sys.executable, "-c", LOGGING], stderr=stderr, env=environment, text=True
    )


def test_the_journal_gets_priorities_but_a_stream_that_only_inherited_its_name_does_not(tmp_path):
    with (tmp_path / "log").open("w") as log:
        stream = os.fstat(log.fileno())
        logged(log, JOURNAL_STREAM=f"{stream.st_dev}:{stream.st_ino}")
        logged(log, JOURNAL_STREAM="1:1")
    lines = (tmp_path / "log").read_text().splitlines()
    assert lines[:2] == ["<6>moved", r"<4>two\nlines\x1b[2J"]
    assert [line.split(" ", 1)[1] for line in lines[2:]] == [
        "info: moved",
        r"warning: two\nlines\x1b[2J",
    ]


def test_a_daemon_whose_stderr_goes_nowhere_uses_syslog():
    assert logged(subprocess.DEVNULL).splitlines()[0] == "syslog 6 moved"
