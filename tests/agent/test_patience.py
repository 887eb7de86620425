"""Long paths, and steps that fail at first."""

import pytest

from guestinit.errors import GuestinitError
from guestinit.nfs import server
from tests.agent.world import Kernel

A, B = "192.0.2.1", "192.0.2.2"


def kinds(guest):
    return [kind for _, kind in guest.events()]


def test_a_long_path_is_healthy_and_its_server_is_followed(guest):
    guest.round_trip = 1.2
    guest.serve("data", A)
    guest.want("data", A)
    guest.run(120)
    since_mounted = kinds(guest)[kinds(guest).index("mounted") :]
    assert (since_mounted, guest.status()["health"], guest.fenced) == (["mounted"], "ok", set())

    guest.move_server(A, B)
    assert (guest.run(), guest.status()["health"]) == (["move"], "ok")


def test_a_path_that_becomes_long_is_learned_once(guest, disk):
    guest.round_trip = 1.2
    guest.run(300)
    assert (kinds(guest).count("unreachable"), kinds(guest)[-1]) == (1, "recovered")
    assert (guest.status()["health"], guest.fenced) == ("ok", set())


def test_a_new_daemon_soon_learns_a_long_path(guest, disk):
    guest.kill()
    server.round_trips.clear()
    guest.round_trip = 1.2
    guest.run(4)
    assert (guest.status()["health"], guest.fenced) == ("ok", set())


@pytest.fixture
def reclaims(guest, disk, monkeypatch):
    """When each was tried, after a restart of the server. They fail until `guest.lockd_is_up`."""
    tries, began = [], guest.now

    def reclaim(*_):
        tries.append(guest.now - began)
        if not guest.lockd_is_up:
            raise GuestinitError("its lock manager is not registered")
        return True

    monkeypatch.setattr(Kernel, "reclaim_locks", reclaim)
    guest.servers[A], guest.lockd_is_up = dict(guest.servers[A]), False
    guest.agent.refresh()
    guest.run(5)
    return tries


def test_a_reclaim_is_tried_until_it_works(guest, reclaims):
    guest.lockd_is_up = True
    guest.run(200)
    assert (reclaims, kinds(guest).count("reclaiming")) == ([0, 1, 3, 7], 1)


def test_a_reclaim_is_given_up_with_the_grace_period_and_logged_once(guest, reclaims, caplog):
    guest.run(200)
    assert 80 < reclaims[-1] < 90
    logged = [each.getMessage() for when in ("setup", "call") for each in caplog.get_records(when)]
    assert sum("version 3 locks are lost" in line for line in logged) == 1


def test_a_reclaim_is_not_tried_at_a_silent_server(guest, reclaims):
    del guest.servers[A]
    guest.agent.refresh()
    guest.run(200)
    assert reclaims == [0, 1, 3]


def test_the_first_failures_of_a_move_are_logged(guest, disk, caplog):
    def fail_twice(step):
        if step == "before move" and guest.steps.count(step) <= 2:
            raise GuestinitError("I/O is held up")

    guest.fault = fail_twice
    guest.move_server(A, B)
    assert guest.run() == ["move"]
    line = f"data: the move to {B} has failed, and is tried again: I/O is held up"
    assert caplog.messages.count(line) == 2
