"""When a mount with dead handles is replaced in place. `guest.harm` would show live files lost."""

import pytest

from guestinit.config import FollowSettings
from guestinit.model import Hooks
from guestinit.plan.health import DEAD_AFTER
from tests.agent.world import Killed

A, B = "192.0.2.10", "192.0.2.11"
NAME, PATH = "files.test", "/mnt/data"
TRITON = "/zones/7b1f0c52-0000-4a68-b1c4-5e2a9d80f6a3/data"
A_WHILE = DEAD_AFTER + 30


@pytest.fixture
def host(guest):
    guest.config = guest.config._replace(follow=FollowSettings(True), on_stale="remount")
    guest.can_heal, guest.names[NAME] = True, A
    return guest


def mounted(host, busy=True, made_with=NAME, export="/data"):
    disk = host.serve("data", A, export)
    mount = host.attach(PATH, A, export)
    mount.host, mount.busy = made_with, busy
    assert host.run() == []
    return disk


@pytest.mark.parametrize(
    ("on_stale", "export", "is_healed"),
    [
        ("remount", "/data", True),
        (None, TRITON, True),
        (None, "/data", False),
        ("report", TRITON, False),
    ],
)
@pytest.mark.parametrize("made_with", [NAME, A])
def test_it_takes_the_setting_or_a_path_that_names_the_volume(
    host, on_stale, export, is_healed, made_with
):
    host.config = host.config._replace(on_stale=on_stale)
    mounted(host, False, made_with, export)
    new = host.serve("data", A, export, number=9)
    assert host.run(A_WHILE) == ["heal"] * is_healed
    assert (host.top(PATH).disk is new) == is_healed


def test_a_busy_mount_waits_until_it_has_been_refused_for_long(host):
    mounted(host)
    host.serve("data", A, number=9)
    assert host.run(DEAD_AFTER) == []
    status = host.status("mnt-data")
    assert (status["state"], status["cause"]) == ("stale", "in-use")
    assert f"refused for {DEAD_AFTER} s" in status["reason"]
    assert host.run(45) == ["heal"] and host.status()["health"] == "ok"
    assert ("mnt-data", "remounted") in host.events() and host.run(A_WHILE) == []


def test_neither_silence_nor_an_earlier_refusal_counts(host):
    disk = mounted(host)
    for _ in range(3):
        del host.servers[A]
        assert host.run(A_WHILE) == []
        host.serve("the bare directory", A, number=9)
        assert host.run(DEAD_AFTER - 10) == []
    host.servers[A] = {"/data": disk}
    assert host.run(A_WHILE) == [] and host.status()["health"] == "ok"


def test_handles_that_come_back_at_the_last_moment_are_kept(host):
    disk = mounted(host)
    host.serve("the bare directory", A, number=9)

    def come_back(step):
        action = host.agent.plan.decisions[0].action
        if step == "before heal" and action.in_place.last_look:
            host.servers[A] = {"/data": disk}

    host.fault = come_back
    assert host.run(2 * A_WHILE) == [] and host.status()["health"] == "ok"


def test_a_replica_is_taken_only_once_the_old_server_is_withdrawn_and_long_gone(host):
    mounted(host)
    host.serve("replica", B, number=9)
    host.names[NAME] = B
    assert host.run(A_WHILE) == []
    del host.servers[A]
    assert host.run(DEAD_AFTER - 10) == []
    host.stand_bys["mnt-data"] = A
    assert host.run(A_WHILE) == []
    host.stand_bys.clear()
    host.command("refresh")
    host.run()
    assert (host.top(PATH).client.address, host.status()["health"]) == (B, "ok")


@pytest.mark.parametrize("busy", [False, True])
def test_an_older_copy_is_never_taken(host, busy):
    disk = mounted(host, busy)
    copy = disk.snapshot()
    disk.make("later")
    host.run()
    host.servers[A] = {"/data": copy}
    assert host.run(3 * A_WHILE) == [] and host.status("mnt-data")["cause"] == "older-copy"


def test_dead_files_do_not_hold_back_a_later_move(host):
    mounted(host)
    host.serve("data", A, number=9)
    assert host.run(A_WHILE) == ["heal"]
    host.kill()
    host.run()
    host.move_server(A, B)
    assert host.run() == ["move"]


def test_a_mount_with_no_name_is_unprotected_and_keeps_no_other_back(host):
    mounted(host, made_with=A)
    assert "[follow.names]" in host.status("mnt-data")["unprotected"]
    host.attach("/mnt/named", A, "/data").host = NAME
    host.run()
    host.move_server(A, B, keeps_old=True)
    assert host.run(A_WHILE) == ["move"] and host.top(PATH).client.address == B


def test_a_pause_holds_it_back(host):
    mounted(host, busy=False)
    host.reconfigure(paused=frozenset({"mnt-data"}))
    host.serve("data", A, number=9)
    assert host.run(A_WHILE) == []


@pytest.mark.parametrize("killed_at", [None, "before heal", "after heal"])
def test_a_volume_of_ours_goes_through_its_hooks_and_stays_ours(host, killed_at):
    def kill_once(step):
        if step == killed_at:
            host.fault = lambda _: None
            raise Killed

    path = host.path("data")
    host.serve("data", A)
    host.want("data", A, on_stale="remount", hooks=Hooks(("stop", path), ("start", path)))
    host.run()
    host.top(path).busy, host.fault = True, kill_once
    host.serve("data", A, number=9)
    assert host.run(60) == ["stop", "heal", "start"]
    host.top(path).busy = False
    del host.volumes["data"]
    assert host.run() == ["unmount"]
