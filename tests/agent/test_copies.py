"""Older copies, other nodes and lost rights, from the first probe to the status."""

import math

import pytest

from guestinit.model import LEASE, Writes
from guestinit.plan.data import Remount
from tests.agent.world import Kernel, Nfs, use

A, B = "192.0.2.1", "192.0.2.2"


def write(guest, disk):
    disk.touch("file")
    guest.run(1.5)


def state(guest):
    status = guest.status("data")
    return status["state"], status["address"]


@pytest.mark.parametrize("address", [A, B])
@pytest.mark.parametrize("restarts", [False, True])
def test_an_older_copy_is_fenced_off_and_the_real_server_is_followed(
    guest, disk, address, restarts
):
    copy = disk.snapshot()
    write(guest, disk)
    if restarts:
        guest.kill()
    del guest.servers[A]
    guest.servers[address], guest.names["data"] = {"/data": copy}, address
    guest.run(400)
    status = guest.status("data")
    assert (status["state"], guest.fenced) == ("stale" if address == A else "blocked", {A})
    assert "older copy" in status["reason"] and "remount --force --yes" in status["next"]
    assert guest.check("data", address)["cause"] == "older-copy"

    guest.servers[address] = {"/data": disk}
    guest.run()
    assert (state(guest), guest.fenced) == (("mounted", address), set())


def test_a_power_cut_that_takes_only_uncommitted_writes_is_followed(guest, disk):
    for calls in range(10, 80, 10):
        guest.writes = Writes(calls, 64 * calls, unstable=5000)
        write(guest, disk)
    disk.cut_power()
    guest.servers, guest.names["data"] = {B: {"/data": disk}}, B
    guest.run()
    assert state(guest) == ("mounted", B)


def keep_writing(guest, disk, seconds):
    for _ in range(seconds * 4):
        disk.touch("file")
        guest.writes = guest.writes._replace(calls=guest.writes.calls + 1)
        guest.run(0.25)


def hold_open(guest, is_outdated):
    """Under a delegation, the kernel keeps the time from before its writes."""
    mount = guest.mounts[0]
    kernel = mount.disk.kernel("file")
    mount.cached = kernel._replace(
        witnesses=(kernel.witnesses[0]._replace(is_outdated=is_outdated),)
    )


@pytest.mark.parametrize("address", [A, B])
def test_other_disks_unstable_pages_do_not_hold_back_a_receipt(guest, disk, address):
    guest.writes = Writes(unstable=5000, is_calm=True)
    keep_writing(guest, disk, 2)
    copy = disk.snapshot()
    keep_writing(guest, disk, 2)
    guest.servers, guest.names["data"] = {address: {"/data": copy}}, address
    guest.run()
    assert guest.status("data")["cause"] == "older-copy"


@pytest.mark.parametrize("trouble", ["never calm", "starved"])
def test_a_copy_is_refused_however_late_the_receipts_are(guest, disk, trouble):
    hold_open(guest, is_outdated=True)
    if trouble == "starved":
        guest.agent.scribe.start = guest.agent.scribe.next_due = lambda: math.inf
    guest.writes = Writes(unstable=5000)
    keep_writing(guest, disk, 5)
    copy = disk.snapshot()
    keep_writing(guest, disk, 2)
    guest.servers, guest.names["data"] = {B: {"/data": copy}}, B
    guest.run(5)
    assert state(guest) == ("blocked", A) and "older copy" in guest.status("data")["reason"]

    guest.servers = {B: {"/data": disk}}
    guest.run()
    assert state(guest) == ("mounted", B)


@pytest.mark.parametrize("is_delegated", [False, True])
def test_what_was_written_while_the_daemon_was_stopped_counts(
    guest, disk, is_delegated, monkeypatch
):
    monkeypatch.setattr(Kernel, "recall", lambda *_: {})
    guest.kill()
    hold_open(guest, is_outdated=True)
    copy = disk.snapshot()
    disk.touch("file")
    if not is_delegated:
        hold_open(guest, is_outdated=False)
    guest.now += 10
    guest.servers, guest.names["data"] = {B: {"/data": copy}}, B
    guest.run()
    assert guest.status("data")["cause"] == ("unproven" if is_delegated else "older-copy")

    guest.servers = {B: {"/data": disk}}
    guest.run()
    if is_delegated:
        assert "--same-disk" in guest.status("data")["next"]
        guest.command("move", old=A, new=[B], same_disk=True)
    assert state(guest) == ("mounted", B)


def test_a_write_to_a_closed_file_that_no_search_finds_counts(guest, disk, cache):
    disk.make("old", "old/file", *(f"{n}{part}" for n in range(200) for part in ("", "/file")))
    guest.run(600)
    copy = disk.snapshot()
    disk.touch("old/file")
    guest.writes = Writes(calls=1)
    use(cache, disk, "old", "old/file")
    guest.run(30)
    guest.servers, guest.names["data"] = {B: {"/data": copy}}, B
    guest.run(5)
    assert "'/data/old/file' is" in guest.status("data")["reason"]

    guest.servers = {B: {"/data": disk}}
    guest.run()
    assert state(guest) == ("mounted", B)


def test_a_server_with_no_signs_may_come_back_with_an_earlier_clock(guest, monkeypatch):
    monkeypatch.setattr(Nfs, "register", lambda _: None)
    disk = guest.serve("data", A)
    disk.verifier, disk.files["file"].changed = bytes(8), 10**12
    guest.want("data", A)
    guest.run()
    guest.servers, guest.names["data"] = {B: {"/data": disk}}, B
    guest.fault = lambda step: step == "after move" and disk.touch("file")
    guest.run()
    assert (state(guest), guest.fenced) == (("mounted", B), set())

    copy = disk.snapshot()
    write(guest, disk)
    guest.servers = {B: {"/data": copy}}
    guest.run()
    assert state(guest) == ("stale", B)


def test_taking_receipts_never_makes_a_stranger_the_volumes_server(guest):
    disk = guest.serve("data", A)
    disk.remove("file")
    guest.want("data", A)
    guest.run()
    guest.mounts[0].cached = disk.make("held").kernel("held")
    guest.run(2)
    guest.serve("stranger", A)
    guest.servers[A] = dict(guest.servers[A])
    for _ in range(3):  # so that receipts are due before the probe is
        disk.touch("held")
        guest.run(2)
    guest.run(20)
    assert (state(guest), guest.fenced) == (("stale", A), {A})


def test_a_boot_waits_for_consent_to_an_older_copy(guest, disk):
    copy = disk.snapshot()
    write(guest, disk)
    guest.kill()
    guest.boot, guest.mounts, guest.servers[A] = 2, [], {"/data": copy}
    guest.run()
    assert (guest.status("data")["state"], guest.mounts) == ("blocked", [])
    guest.command("remount", volume="data", force=True, accepts="*")
    guest.run()
    assert (state(guest), guest.mounts[0].disk) == (("mounted", A), copy)


def test_a_planned_move_compares_the_two_and_looks_again_at_the_last_moment(guest, disk):
    guest.servers[B], guest.names["data"] = {"/data": disk.snapshot()}, B
    assert guest.check("data", B)["server"] == "same-data"
    guest.fault = lambda step: step == "before move" and disk.touch("file")
    guest.run()
    assert state(guest) == ("blocked", A)


def test_a_copy_that_has_been_written_since_is_told_while_the_old_address_answers(guest, disk):
    copy = disk.snapshot()
    write(guest, disk)
    copy.touch("file")
    guest.servers[B], guest.names["data"] = {"/data": copy}, B
    guest.run()
    assert state(guest) == ("blocked", A) and "differ" in guest.status("data")["reason"]


@pytest.mark.parametrize(
    ("case", "waits"),
    [("stalled", True), ("idle", False), ("withdrawn", False), ("same server", False)],
)
def test_a_node_that_may_still_write_is_left_only_after_a_lease(guest, disk, case, waits):
    guest.servers[B] = guest.servers[A] if case == "same server" else {"/data": disk}
    guest.stand_bys, guest.is_owed_a_change = {"data": B}, case != "idle"
    guest.names["data"] = B if case == "withdrawn" else A
    del guest.servers[A]
    guest.run(LEASE - 5)
    assert state(guest) == (("unreachable", A) if waits else ("mounted", B))
    guest.run(25)
    assert state(guest) == ("mounted", B)


def test_a_node_that_answers_the_kernel_before_our_probe_is_not_left(guest, disk):
    guest.servers[B], guest.stand_bys, guest.is_owed_a_change = {"/data": disk}, {"data": B}, True
    stalled = guest.servers.pop(A)
    guest.run(25)
    guest.is_owed_a_change = False
    guest.run(5)
    guest.servers[A] = stalled
    guest.run()
    assert state(guest) == ("mounted", A)


def test_a_change_that_begins_as_a_failover_does_stops_it(guest, disk):
    guest.servers[B], guest.stand_bys = {"/data": disk}, {"data": B}
    del guest.servers[A]
    guest.fault = lambda step: step == "before move" and setattr(guest, "is_owed_a_change", True)
    guest.run(60)
    assert state(guest) == ("unreachable", A)


def test_check_says_who_is_there_and_what_right_would_be_lost(guest, disk):
    guest.servers[B] = guest.servers[A]
    assert guest.check("data", B)["server"] == "same-server"
    guest.servers[B] = {"/data": disk.snapshot()}
    guest.servers[B]["/data"].is_read_only = True
    found = guest.check("data", B)
    assert (found["ok"], found["cause"], found["server"]) == (False, "fewer-rights", "same-data")
    guest.names["data"] = B
    guest.run()
    assert state(guest) == ("blocked", A)


def test_a_remount_that_is_refused_does_not_pass_for_a_recovery(guest, disk):
    copy = disk.snapshot()
    write(guest, disk)
    del guest.servers[A]
    guest.servers[B], guest.names["data"] = {"/data": copy}, B
    guest.run(20)
    guest.agent.ask_for_remount("data", Remount(False, ""))
    guest.run(5)
    status = guest.status("data")
    assert (status["ready"], "remount --force --yes" in status["next"]) == (False, True)
    assert ("data", "recovered") not in guest.events()
