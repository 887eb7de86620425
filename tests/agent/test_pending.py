"""A move that is announced and not made: what the status, the events and `check` say."""

import select

import pytest

from guestinit.model import LOCAL, OWN_FIREWALL, PIN
from guestinit.nfs.rpc import SilentError
from tests.agent.world import Connection, Kernel
from tests.cli.schemas import validate

A, B, C = "192.0.2.1", "192.0.2.2", "192.0.2.3"


@pytest.fixture(autouse=True)
def mounted(guest):
    guest.serve("data", A)
    guest.want("data", A)
    guest.run()


def pin(guest, address):
    fields = {"listed_host": "data.test", "listed_origin": LOCAL}
    guest.volumes["data"] = guest.volumes["data"]._replace(host=address, origin=PIN, **fields)


def kinds(guest):
    return [kind for name, kind in guest.events()[1:] if name == "data"]


def dead(guest):
    return "does not answer"


def forbidden(guest):
    guest.serve("other", B, "/other", number=9)
    return "does not know"


def locked(guest):
    guest.servers[B] = dict(guest.servers[A])  # another node, which would not know the lock
    guest.locked[guest.mounts[0].device] = "a lock is held by app (7)"
    guest.agent.look_again()
    guest.run(0)
    return "app (7)"


def busy(guest):
    guest.servers[B], guest.mounts[0].busy, guest.moves_live = guest.servers[A], True, False
    guest.kill()
    return "in use by app (7)"


def paused(guest):
    guest.servers[B] = guest.servers[A]
    guest.reconfigure(paused=frozenset(["data"]))
    return "paused"


def pinned(guest):
    guest.servers[B] = guest.servers[A]
    pin(guest, A)
    return f"pinned to {A}, while dns lists {B}"


def anchored(guest):
    guest.servers[B] = guest.servers[A]
    guest.serve("logs", A, "/logs", number=2)
    guest.want("logs", A, "/logs")
    guest.run()
    return "shares its connection with logs"


@pytest.mark.parametrize("obstacle", [dead, forbidden, locked, busy, paused, pinned, anchored])
def test_it_is_pending_at_once_and_overdue_after_30_seconds(guest, obstacle):
    why = obstacle(guest)
    guest.names["data"] = B
    assert guest.run(29) == []
    status = guest.status("data")
    assert (status["address"], status["pending"]["address"], status["overdue"]) == (A, B, False)
    assert why in status["pending"]["reason"] and status["next"]

    guest.kill()  # which must not start the wait anew
    guest.run(1.1)
    assert guest.status("data")["pending"]["since"] == status["pending"]["since"]
    assert (guest.status()["health"], guest.status()["servers"].keys()) == ("degraded", {A})
    assert (kinds(guest).count("announced"), kinds(guest).count("overdue")) == (1, 1)
    validate("status", guest.status())


def test_an_address_that_is_only_a_stand_by_or_a_pin_that_agrees_is_not_pending(guest):
    pin(guest, A)
    guest.run(60)
    assert (guest.status("data")["pending"], guest.status()["health"]) == (None, "ok")


def test_a_forgotten_pin_is_named_when_its_address_dies(guest):
    pin(guest, A)
    guest.move_server(A, B)
    guest.run()
    status = guest.status("data")
    assert (status["state"], status["next"][-20:]) == ("unreachable", "guestinit unpin data")
    assert status["reason"].startswith(f"it is pinned to {A}, while dns lists {B}")


def test_the_events_tell_a_move_that_goes_wrong_and_then_right(guest):
    guest.names["data"] = B
    guest.run(40)
    guest.names["data"] = A
    guest.run()
    assert kinds(guest) == ["announced", "refused", "overdue", "withdrawn"]

    server = guest.servers.pop(A)
    guest.run()
    guest.names["data"] = C
    guest.run(10)
    guest.servers[C] = server
    guest.run()
    assert kinds(guest)[4:] == ["unreachable", "fenced", "announced", "refused", "moved"]
    assert 10 <= guest.agent.events.read()[-1]["waited"] <= 16


def test_a_server_that_comes_and_goes_all_day_leaves_few_events_and_the_last_is_true(guest):
    for _ in range(100):
        server = guest.servers.pop(A)
        guest.run(15)
        guest.servers[A] = server
        guest.run(15)
    guest.run(330)
    events = guest.agent.events.read()
    assert len(events) < 50 and events[-1]["kind"] == "recovered"
    assert sum(e.get("repeats", 1) for e in events if e["kind"] == "unreachable") == 100


def test_a_planned_move_waits_for_a_lock_unless_the_old_address_dies(guest):
    locked(guest)
    guest.names["data"] = B
    assert guest.run() == []
    del guest.servers[A]
    guest.stranded.add(guest.mounts[0].device)
    assert guest.run() == ["move"]
    status = guest.status("data")
    assert (status["stranded_locks"], status["ready"], guest.status()["health"]) == (
        True,
        True,
        "degraded",
    )

    guest.locked.clear()
    assert (guest.run(3), guest.status()["health"]) == (["unlock"], "ok")
    assert kinds(guest)[-2:] == ["stranded", "unlocked"]


@pytest.mark.parametrize("held_for", range(20, 50, 7))
def test_stranded_locks_are_freed_soon_on_a_kernel_that_tells_of_other_changes(
    guest, monkeypatch, held_for
):
    monkeypatch.setattr(Kernel, "wakeups", lambda _: {0: select.POLLPRI})
    locked(guest)
    guest.move_server(A, B)
    guest.stranded.add(guest.mounts[0].device)
    assert guest.run(held_for) == ["move"]
    guest.locked.clear()
    assert guest.run(3) == ["unlock"]


def test_a_planned_move_is_made_soon_after_the_lock_is_released(guest):
    locked(guest)
    guest.names["data"] = B
    guest.run()
    guest.locked.clear()
    assert guest.run(3) == ["move"]


def test_check_proves_every_mount_that_would_go_along_and_changes_nothing(guest):
    guest.serve("theirs", A, "/theirs", number=2)
    guest.attach("/srv/theirs", A, "/theirs")
    guest.servers[B], guest.servers[C] = guest.servers[A], {"/data": guest.servers[A]["/data"]}
    guest.run()
    before = len(guest.steps), guest.events()

    good, bad = guest.check("data", B), guest.check("data", C)
    validate("check", good), validate("check", bad)
    assert (good["ok"], good["strategy"], good["files_stay_open"]) == (True, "repoint", True)
    assert [mount["cause"] for mount in bad["mounts"]] == [None, "refused-export"]
    assert (bad["ok"], bad["reason"].split()[0]) == (False, "/srv/theirs")
    assert (len(guest.steps), guest.events()) == before


@pytest.mark.parametrize(
    ("obstacle", "warning"),
    [
        (locked, "app (7)"),
        (busy, "app (7)"),
        (paused, "resume"),
        (pinned, "unpin"),
        (anchored, "logs"),
    ],
)
def test_check_warns_of_what_would_delay_the_move(guest, obstacle, warning):
    obstacle(guest)
    result = guest.check("data", B)
    assert result["ok"] and [warning in each for each in result["warnings"]] == [True]
    assert result["files_stay_open"] is (obstacle is not busy)


def test_check_refuses_another_volume_whether_or_not_ours_is_mounted(guest):
    guest.serve("other", B, number=9), guest.serve("twin", C)
    assert guest.check("data", C)["cause"] == "unproven"
    assert guest.check("data", B)["cause"] == "another-volume"
    assert guest.check("data", A)["strategy"] is None
    guest.mounts.clear()
    assert not guest.check("data", C)["ok"]
    assert guest.check("data", B)["cause"] == "another-volume"
    assert guest.check("data", A)["strategy"] == "mount"


@pytest.mark.parametrize("keeps_old", [True, False])
def test_a_new_address_behind_our_own_firewall_is_not_blamed_on_its_server(
    guest, disk, keeps_old, monkeypatch
):
    def connect(address, *_):
        if address == "192.0.2.99":
            raise SilentError(OWN_FIREWALL)
        return Connection(guest, address)

    monkeypatch.setattr("guestinit.nfs.server.Connection", connect)
    guest.move_server("192.0.2.1", "192.0.2.99", keeps_old)
    guest.run()
    status = guest.status("data")
    assert OWN_FIREWALL in status["reason"] and "check the server" not in status["next"]
