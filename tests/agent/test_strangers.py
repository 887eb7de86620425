"""When the kernel is kept from an address, and what happens when a source names the wrong one."""

import pytest

from guestinit.errors import GuestinitError
from guestinit.model import Fence, Finding, MountTable, Question, Verdict
from guestinit.plan import plan

A, B = "192.0.2.1", "192.0.2.2"


def test_a_silent_address_is_fenced_until_the_right_server_is_back(guest, disk):
    assert guest.fenced == set()
    server = guest.servers.pop(A)
    guest.run()
    assert guest.fenced == {A}

    guest.serve("stranger", A, number=9)
    guest.run()
    assert guest.fenced == {A}

    guest.servers[A] = server
    guest.run()
    assert (guest.fenced, guest.status()["health"]) == (set(), "ok")


def test_a_closed_fence_is_renewed_well_before_it_lapses(guest, disk):
    del guest.servers[A]
    guest.run()
    times = []
    guest.fault = lambda step: step == "fence" and times.append(guest.now)
    guest.run(300)
    assert max(late - early for early, late in zip(times, [*times[1:], guest.now])) <= 11


def test_a_fence_outlasts_a_restart_and_a_pause_and_goes_with_the_move(guest, disk):
    server = guest.servers.pop(A)
    guest.run()
    guest.kill()
    guest.config = guest.config._replace(paused=frozenset("*"))
    seen = []
    guest.fault = lambda step: seen.append(set(guest.fenced))
    guest.run()
    assert seen and all(fenced == {A} for fenced in [*seen, guest.fenced])

    guest.agent.reconfigure(guest.config._replace(paused=frozenset()))
    guest.servers[B], guest.names["data"] = server, B
    assert (guest.run(), guest.fenced) == (["move"], set())


def test_turning_the_setting_off_opens_it(guest, disk):
    del guest.servers[A]
    guest.run()
    guest.agent.reconfigure(guest.config._replace(fence=False))
    guest.run()
    assert guest.fenced == set()


def test_a_server_that_was_never_seen_is_not_fenced(guest):
    guest.serve("data", A)
    guest.attach(guest.path("data"), A, "/data")
    del guest.servers[A]
    guest.want("data", A)
    guest.run()
    assert (guest.status("data")["state"], guest.fenced) == ("unreachable", set())


@pytest.mark.parametrize("ours", [True, False])
def test_a_deleted_export_does_not_cut_off_its_servers_other_mounts(guest, disk, ours):
    guest.serve("logs", A, "/logs", number=2)
    if ours:
        guest.want("logs", A, "/logs")
    else:
        guest.attach(guest.path("logs"), A, "/logs")
    guest.run()
    del guest.servers[A]["/data"]
    guest.run()
    assert (guest.status("data")["state"], guest.fenced) == ("stale", set())


def test_a_dead_port_does_not_cut_off_another_of_the_same_host(guest, disk):
    guest.serve("logs", A, "/logs", number=2)
    guest.want("logs", A, "/logs")
    guest.run()
    observed = guest.agent.observed
    data, logs = observed.table.nfs
    table = MountTable((data, other := logs._replace(port=2050)))
    findings = {
        Question(A, 2049, "data", "/data", (4,), data): Finding(Verdict.SAME),
        Question(A, 2050, "logs", "/logs", (4,), other): Finding(Verdict.SILENT),
    }
    fences = plan(guest.agent.wanted, observed._replace(table=table, findings=findings)).fences
    assert fences == {Fence(A, 2049, False), Fence(A, 2050, False)}


def test_a_new_volume_waits_rather_than_open_the_fence(guest, disk):
    del guest.servers[A]
    guest.run()
    guest.serve("logs", A, "/logs", number=2)
    guest.want("logs", A, "/logs")
    assert (guest.run(), guest.fenced) == ([], {A})
    assert "fenced off" in guest.status("logs")["reason"]


def test_a_remount_that_is_refused_as_busy_never_opens_the_fence(guest, disk):
    guest.top(guest.path("data")).busy = True
    guest.serve("stranger", A, number=9)
    guest.run()
    seen = []
    guest.fault = lambda step: seen.append(set(guest.fenced))
    with pytest.raises(GuestinitError, match="in use"):
        guest.command("remount", volume="data", force=False, accepts="*")
    assert seen and all(fenced == {A} for fenced in seen)


def test_a_wrong_record_is_to_be_corrected_and_the_first_volume_is_taken_back(guest, disk):
    other = guest.serve("other", B, number=9)
    guest.names["data"] = B
    guest.run()
    assert guest.status("data")["next"] == f"correct dns, which gives {B} for data"

    guest.command("remount", volume="data", force=False, accepts="*")
    assert guest.top(guest.path("data")).disk is other
    assert ("data", "replaced") in guest.events()

    guest.kill()
    guest.names["data"] = A
    assert guest.run() == ["unmount", "mount"]
    assert (guest.top(guest.path("data")).disk, guest.status()["health"]) == (disk, "ok")

    guest.names["data"] = B
    assert (guest.run(), guest.status("data")["state"]) == ([], "blocked")


def test_a_proof_from_before_the_old_address_failed_is_not_relied_on(guest, disk):
    guest.locked[guest.mounts[0].device] = "a lock is held by app (7)"
    guest.agent.look_again()
    guest.run(0)
    guest.servers[B], guest.names["data"] = dict(guest.servers[A]), B  # a node without the lock
    guest.run(31)  # to between two proofs
    server = guest.servers.pop(A)
    del guest.servers[B]
    guest.serve("stranger", B, number=9)
    guest.agent.prober.hurry(lambda question: question.is_current)
    assert guest.run() == []

    guest.servers[B] = server
    assert guest.run() == ["move"]


def test_an_address_that_fails_before_the_move_to_it_is_confirmed_is_fenced(guest, disk):
    fenced = set()

    def lose_it_meanwhile(step):
        if step == "after move" and guest.servers.pop(B, None):
            guest.run(1.5)
            fenced.update(guest.fenced)

    guest.fault = lose_it_meanwhile
    guest.move_server(A, B)
    guest.run()
    assert B in fenced
