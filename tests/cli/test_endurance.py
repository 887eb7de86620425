"""Thousands of passes with sources that keep refusing leave the daemon as it was."""

import os
import subprocess
from pathlib import Path

import pytest

from guestinit.agent import control

REFUSING = """
[metadata]
burst = 1000
refill = 1
[cloudapi]
url = "https://127.0.0.1:8443"
account = "acme"
key = "missing.key"
burst = 1000
"""


def footprint(pid):
    """The least of several looks, since a pass may be under way."""
    looks = []
    for _ in range(50):
        status = dict(
            line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines()
        )
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        counts = (int(status["Threads"]), len(os.listdir(f"/proc/{pid}/fd")), len(children))
        looks.append((int(status["VmRSS"].split()[0]), *counts))
    return list(map(min, zip(*looks)))


@pytest.mark.endurance
@pytest.mark.timeout(900)
def test_the_daemon_stays_flat_and_quiet(guest):
    (guest.folder / "conf.d").mkdir()
    (guest.folder / "conf.d/refusing.toml").write_text(REFUSING)
    guest.publish(guest.volume("literal"), guest.volume("named", "data.example.test"))

    def passes(count):
        for _ in range(count):
            report = control.ask(guest.folder / "run", {"command": "refresh", "timeout": 60}, 90)
        return report

    with guest.started("run", stderr=subprocess.PIPE) as daemon:
        guest.status_when(lambda report: report["daemon"] and report["volumes"])
        good = guest.metadata.values["guestinit:volumes"]
        guest.metadata.values["guestinit:volumes"] = " " * (64 << 20)
        assert "MiB" in passes(1)["metadata"]["error"]
        guest.metadata.values["guestinit:volumes"] = good
        passes(500)
        size, *counts = footprint(daemon.pid)
        report = passes(1500)
        later_size, *later_counts = footprint(daemon.pid)
        daemon.terminate()
        logged = daemon.stderr.read().splitlines()

    assert [volume["name"] for volume in report["volumes"]] == ["literal", "named"]
    assert "missing.key" in report["sources"]["cloudapi"]["error"]
    assert later_size < size + 3072 and size < 64 << 10
    assert all(later <= count + 2 for count, later in zip(counts, later_counts))
    assert len(logged) < 30, logged
