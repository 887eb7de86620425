"""The code beside each reason, and the mounts that depend on a redirect."""

import re
from pathlib import Path
from typing import get_args

import pytest

from guestinit.errors import GuestinitError
from guestinit.model import Mount, Route
from guestinit.plan import Decision
from guestinit.plan.causes import Cause
from guestinit.status import documents, metrics

A, B = "192.0.2.1", "192.0.2.2"


def the_server_dies(guest):
    del guest.servers[A]


def a_stranger_is_announced(guest):
    guest.serve("stranger", B, number=9)
    guest.names["data"] = B


def a_lock_would_be_lost(guest):
    guest.locked[guest.mounts[0].device] = "a lock is held by app (7)"
    guest.agent.look_again()
    guest.run(0)
    guest.servers[B], guest.names["data"] = dict(guest.servers[A]), B


def the_old_server_has_a_write(guest):
    guest.servers[B], guest.stand_bys = dict(guest.servers.pop(A)), {"data": B}
    guest.is_owed_a_change = True


def the_move_fails(guest):
    def fail(step):
        if step == "before move":
            raise GuestinitError("it failed")

    guest.fault = fail
    guest.move_server(A, B)


def it_is_unlisted_while_in_use(guest):
    guest.mounts[0].busy = True
    guest.volumes.clear()


@pytest.mark.parametrize(
    ("happening", "cause"),
    [
        (the_server_dies, "no-answer"),
        (a_stranger_is_announced, "another-volume"),
        (a_lock_would_be_lost, "lock-held"),
        (the_old_server_has_a_write, "write-unanswered"),
        (the_move_fails, "action-failed"),
        (it_is_unlisted_while_in_use, "in-use"),
    ],
)
def test_the_status_and_the_metrics_give_the_cause(guest, disk, happening, cause):
    assert guest.status("data")["cause"] is None
    happening(guest)
    guest.run()
    assert guest.status("data")["cause"] == cause
    sample = f'guestinit_volume_cause{{volume="data",cause="{cause}"}} 1'
    assert sample in metrics.render(guest.status())


def test_the_manual_lists_every_cause():
    page = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()
    section = page.partition("## Causes")[2].partition("\n## ")[0]
    assert {*get_args(Cause)} <= {*re.findall(r"`([a-z-]+)`", section)}


@pytest.mark.parametrize(
    ("address", "route", "shown"),
    [
        (B, Route("redirect", A, A), A),
        (A, Route("redirect", A, A), None),
        (B, Route("repoint", A), None),
    ],
)
def test_only_a_mount_that_a_redirect_has_moved_depends_on_one(address, route, shown):
    mount = Mount("/mnt/data", "/data", address, "0:50", first_address=A, route=route)
    decision = Decision("data", "/mnt/data", "mounted", mount=mount)
    assert documents.volume_status(decision)["redirected_from"] == shown
