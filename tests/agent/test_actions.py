"""The half that acts, one scenario each."""

import os
from contextlib import nullcontext

import pytest

from guestinit.errors import GuestinitError, UnconfirmedError
from guestinit.model import Hooks
from guestinit.plan.data import ANYTHING, Remount
from tests.agent.world import Killed

A, B, C = "192.0.2.1", "192.0.2.2", "192.0.2.3"


def hooks(guest):
    return Hooks(("stop", guest.path("data")), ("start", guest.path("data")))


def mounted(guest, **fields):
    disk = guest.serve("data", A)
    guest.want("data", A, **fields)
    assert guest.run() == ["mount"]
    return disk


def once(guest, step, happens):
    def fault(name):
        if name == step:
            guest.fault = lambda _: None
            happens()

    guest.fault = fault


def fail(error=GuestinitError):
    raise error("it went wrong")


def test_a_volume_is_mounted_followed_and_dropped(guest):
    mounted(guest)
    guest.move_server(A, B)
    assert (guest.run(), guest.run(), guest.status("data")["address"]) == (["move"], [], B)
    del guest.volumes["data"]
    assert (guest.run(), guest.mounts, os.path.exists(guest.path("data"))) == (
        ["unmount"],
        [],
        False,
    )
    assert [kind for _, kind in guest.events()] == ["mounted", "announced", "moved", "unmounted"]


def test_an_outage_of_the_sources_leaves_volumes_mounted_even_across_a_restart(guest):
    mounted(guest)
    guest.sources_fail = True
    guest.kill()
    assert (guest.run(), guest.status("data")["state"]) == ([], "mounted")


def test_a_busy_volume_that_can_only_be_remounted_goes_through_its_hooks(guest):
    guest.moves_live = False
    mounted(guest, hooks=hooks(guest))
    guest.top(guest.path("data")).busy = True
    guest.move_server(A, B, keeps_old=True)
    assert guest.run() == ["stop", "unmount", "mount", "start"]


def test_services_are_started_again_after_a_kill_in_the_middle_of_a_remount(guest):
    guest.moves_live = False
    mounted(guest, hooks=hooks(guest))
    guest.top(guest.path("data")).busy = True
    guest.move_server(A, B, keeps_old=True)
    once(guest, "after unmount", lambda: fail(Killed))
    assert guest.run() == ["stop", "unmount", "mount", "start"]


def test_a_failed_remount_goes_back_to_the_same_volume(guest):
    guest.moves_live = False
    mounted(guest)
    guest.move_server(A, B, keeps_old=True)
    once(guest, "before mount", fail)
    assert (guest.run(), guest.status("data")["address"]) == (["unmount", "mount"], A)


def test_a_failed_remount_does_not_go_back_to_a_stranger(guest):
    guest.moves_live = False
    disk = mounted(guest)
    guest.move_server(A, B)
    guest.serve("stranger", A)
    once(guest, "before mount", fail)
    assert (guest.run(), guest.top(guest.path("data")).disk) == (["unmount", "mount"], disk)


@pytest.mark.parametrize("moves_live", [True, False])
def test_a_file_system_that_is_stacked_on_a_volume_stays(guest, moves_live):
    guest.moves_live = moves_live
    mounted(guest)
    stacked = guest.attach(guest.path("data"))
    del guest.volumes["data"]
    assert guest.run() == []
    assert "tmpfs" in guest.status("data")["reason"]
    guest.mounts.remove(stacked)
    assert guest.run(90) == ["unmount"]


def test_a_neighbour_that_is_unproven_is_not_taken_along(guest):
    mounted(guest)
    guest.serve("theirs", A, "/theirs", number=2).remove("file")
    theirs = guest.attach("/srv/theirs", A, "/theirs")
    guest.top(guest.path("data")).busy = True
    guest.run()
    guest.servers[B] = {"/data": guest.servers.pop(A)["/data"]}
    guest.serve("look-alike", B, "/theirs", number=2)
    guest.names["data"] = B
    assert (guest.run(), theirs.client.address) == ([], A)
    assert "shares its connection with /srv/theirs" in guest.status("data")["reason"]


def test_a_migrated_volume_waits_until_it_is_idle(guest):
    mounted(guest, on_stale="remount")
    guest.top(guest.path("data")).busy = True
    guest.serve("data", A, number=9)
    assert guest.run() == []
    assert (guest.status("data")["state"], "app (7)" in guest.status("data")["reason"]) == (
        "stale",
        True,
    )
    guest.top(guest.path("data")).busy = False
    assert (guest.run(), guest.status()["health"]) == (["unmount", "mount"], "ok")


@pytest.mark.parametrize("force", [False, True])
def test_remount_accepts_a_volume_that_was_replaced_only_when_told_to(guest, force):
    disk = mounted(guest)
    replacement = guest.serve("replacement", A, number=9)
    assert (guest.run(), guest.status("data")["state"]) == ([], "stale")
    with pytest.raises(UnconfirmedError, match=f"{A} has not proved.*--yes"):
        guest.command("remount", volume="data", force=force)
    assert (guest.run(), guest.top(guest.path("data")).disk) == ([], disk)
    guest.command("remount", volume="data", force=force, accepts=ANYTHING)
    assert guest.top(guest.path("data")).disk is replacement


def test_remount_needs_no_consent_for_the_same_volume(guest):
    disk = mounted(guest)
    guest.command("remount", volume="data", force=False)
    assert guest.top(guest.path("data")).disk is disk and ("data", "remounted") in guest.events()


def test_remount_knows_another_volume_without_its_notes(guest):
    disk = mounted(guest)
    guest.kill()
    (guest.config.state_dir / "volumes.json").unlink()
    guest.move_server(A, B)
    guest.serve("other", B, number=9)
    guest.run()
    with pytest.raises(UnconfirmedError):
        guest.command("remount", volume="data", force=True)
    assert guest.top(guest.path("data")).disk is disk


@pytest.mark.parametrize("third_at", [None, B, C])
def test_an_answer_accepts_only_what_the_person_was_shown(guest, third_at):
    disk, other = mounted(guest), guest.serve("other", B, number=8)
    guest.names["data"] = B
    guest.agent.ask_for_remount("data", Remount())
    assert guest.run() == []
    shown = guest.agent.plan.decisions[0].unconfirmed
    guest.kill()
    if third_at:
        guest.serve("third", third_at, number=9)
        guest.names["data"] = third_at
    guest.run()
    with pytest.raises(UnconfirmedError) if third_at else nullcontext():
        guest.command("remount", volume="data", force=False, accepts=shown.key)
    assert guest.top(guest.path("data")).disk is (disk if third_at else other)


@pytest.mark.parametrize("name", ["data", "blocked", "b"])
def test_a_complaint_names_its_volume(guest, caplog, name):
    guest.moves_live = False
    guest.serve(name, A)
    guest.want(name, A)
    guest.run()
    guest.top(guest.path(name)).busy = True
    guest.move_server(A, B, keeps_old=True)
    guest.run()
    assert f"{name}: blocked: it must be remounted" in caplog.text


def test_a_failed_mount_of_another_volume_does_not_cost_the_notes_of_ours(guest):
    disk = mounted(guest)
    guest.kill()
    guest.mounts.clear()
    guest.serve("stranger", B, number=9)
    guest.names["data"] = B
    guest.fault = lambda step: step == "before mount" and fail()
    assert guest.run() == []
    guest.fault, guest.names["data"] = lambda _: None, A
    guest.turn()
    guest.sources_fail = True  # so only the notes can vouch for it
    assert (guest.run(), guest.top(guest.path("data")).disk) == (["mount"], disk)


def test_moves_that_are_ready_together_share_a_job_and_a_failure_stays_with_its_cause(guest):
    for name, address in zip("abc", (A, B, C)):
        guest.serve(name, address)
        guest.want(name, address)
    guest.run()
    guest.config = guest.config._replace(paused=frozenset("*"))
    guest.kill()
    for number, address in enumerate((A, B, C), 1):
        guest.move_server(address, f"198.51.100.{number}")
    guest.run(1)
    batches, move = [], guest.agent.brand.move

    def move_all_but_b(moves):
        batches.append("".join(each.mounts[0].mountpoint[-1] for each in moves))
        return fail() if "b" in batches[-1] else move(moves)

    guest.agent.brand.move = move_all_but_b
    guest.agent.reconfigure(guest.config._replace(paused=frozenset()))
    guest.run(0.5)
    assert (batches[0], sorted(batches[1:])) == ("abc", ["a", "b", "c"])
    assert [guest.status(name)["state"] for name in "abc"] == ["mounted", "moving", "mounted"]
