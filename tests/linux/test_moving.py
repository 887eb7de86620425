"""The Linux brand moves mounts, in a kernel that is kept in memory."""

import errno
import os
from itertools import count

import pytest

from guestinit.errors import BusyError, GuestinitError, HungError
from guestinit.linux import libc, mover
from guestinit.linux.repoint import resend
from tests.linux.kernel import KilledError

A, B, C = "192.0.2.10", "192.0.2.11", "192.0.2.12"
WAYS = [("repoint", "3"), ("repoint", "4.2"), ("redirect", "3"), ("redirect", "4.2")]
each_way = pytest.mark.parametrize(("strategy", "version"), WAYS)


def assert_arrived(kernel, agent, mount, address):
    seen = agent.sees(mount)
    assert (kernel.reached(mount), seen.address, seen.route.is_whole) == ({address}, address, True)
    assert not any(map(kernel.is_held, mount.transports))


@pytest.mark.parametrize(("version", "redirects"), [("3", {}), ("4.0", {}), ("4.1", {A: B})])
def test_only_a_mount_that_needs_its_callbacks_is_redirected(kernel, agent, version, redirects):
    server = kernel.server(A)
    mount = kernel.mount(A, version, nconnect=2)
    server.addresses = {B}
    agent.move(mount, B)

    assert_arrived(kernel, agent, mount, B)
    assert (kernel.redirects(), kernel.dead_ends.keys()) == (redirects, redirects.keys())
    assert {each.address for each in mount.transports} == {A if redirects else B}


def test_a_version_3_mount_goes_the_way_of_a_newer_one_at_its_address(kernel, agent):
    server = kernel.server(A)
    old, new = kernel.mount(A), kernel.mount(A, "4.2")
    server.addresses = {B}
    agent.move(old, B)
    assert (kernel.reached(old), kernel.reached(new), kernel.redirects()) == ({B}, {B}, {A: B})


@each_way
@pytest.mark.parametrize("planned", [False, True])
def test_a_mount_moves_twice_and_comes_home_with_nothing_left(
    kernel, agent, strategy, version, planned
):
    agent.start(strategy)
    server = kernel.server(A, B, C)
    mount = kernel.mount(A, version, nconnect=2)
    for address in (B, C, A):
        server.addresses = server.addresses if planned else {address}
        agent.move(mount, address, planned=planned, is_same_server=True)
        assert_arrived(kernel, agent, mount, address)
    assert (kernel.tables, kernel.dead_ends, agent.brand.survey().vacancies) == ({}, {}, ())


@each_way
def test_a_transport_that_has_backed_off_is_hurried(kernel, agent, strategy, version):
    agent.start(strategy)
    mount = kernel.mount(A, version)  # where nobody answers
    kernel.server(B)
    agent.move(mount, B)
    assert_arrived(kernel, agent, mount, B)


@each_way
def test_a_locked_transport_does_not_hold_a_move_up(kernel, agent, strategy, version):
    agent.start(strategy)
    mount = kernel.mount(A, version)
    mount.transports[0].is_locked = True
    kernel.server(B)
    kernel.run()
    agent.move(mount, B)
    assert_arrived(kernel, agent, mount, B)


def test_a_kernel_without_transports_in_sysfs_redirects(kernel, agent):
    kernel.has_sysfs = False
    server, mount = kernel.server(A), kernel.mount(A)
    server.addresses = {B}
    agent.move(mount, B)
    assert_arrived(kernel, agent, mount, B)
    assert kernel.redirects() == {A: B}


def test_a_guest_without_nftables_repoints(kernel, agent):
    kernel.programs = set()
    agent.start()
    kernel.server(A, B)
    mount = kernel.mount(A, "4.2")
    agent.move(mount, B, planned=True, is_same_server=True)
    assert_arrived(kernel, agent, mount, B)
    assert "nft" not in kernel.steps


@pytest.mark.parametrize("lack", ["missing", "failing"])
@pytest.mark.parametrize("use", ["a slow call", "quick calls"])
def test_with_no_hold_a_mount_in_use_waits_for_its_address_to_go(kernel, agent, lack, use):
    def work(_):
        kernel.answered += use == "quick calls"
        kernel.run()

    kernel.programs, kernel.is_busy = {"nft"} if lack == "failing" else set(), use == "a slow call"
    agent.start()
    server, mount = kernel.server(A, B), kernel.mount(A)
    agent.tidy()
    kernel.failing, kernel.before_step = {"nft"}, work
    with pytest.raises(BusyError, match=r"waits to be idle, since .*nft"):
        agent.move(mount, B, planned=True, is_same_server=True)
    assert_arrived(kernel, agent, mount, A)

    server.addresses = {B}
    agent.move(mount, B)
    assert_arrived(kernel, agent, mount, B)


@each_way
def test_a_move_that_no_io_gets_through_stays_torn(kernel, agent, strategy, version):
    agent.start(strategy)
    server, mount = kernel.server(A), kernel.mount(A, version)
    server.addresses = set()
    with pytest.raises(HungError):
        agent.move(mount, B)
    assert not agent.sees(mount).route.is_whole

    server.addresses = {C}
    agent.move(mount, C)
    assert_arrived(kernel, agent, mount, C)


def test_two_servers_mounts_that_meet_at_one_address_part_again(kernel, agent):
    kernel.server(A, B, C)
    visitor, resident = kernel.mount(A), kernel.mount(B)
    agent.move(visitor, B)
    agent.start()
    agent.move(visitor, C)
    assert (kernel.reached(visitor), kernel.reached(resident)) == ({C}, {B})


def test_a_mount_may_go_to_an_address_that_another_is_redirected_from(kernel, agent):
    first, second = kernel.server(A), kernel.server(C)
    redirected, other = kernel.mount(A, "4.2"), kernel.mount(C)
    first.addresses = {B}
    agent.move(redirected, B)
    second.addresses = {A}
    agent.move(other, A)
    assert (kernel.reached(redirected), kernel.reached(other)) == ({B}, {A})


@each_way
def test_a_mount_that_was_made_after_the_proof_stops_the_move(kernel, agent, strategy, version):
    agent.start(strategy)
    kernel.server(A, B)
    mount = kernel.mount(A, version)
    move = agent.plan(mount, B)
    kernel.mount(A, version)
    with pytest.raises(GuestinitError, match="must be proven too"):
        agent.brand.move([move])
    assert_arrived(kernel, agent, mount, A)


@each_way
@pytest.mark.parametrize("planned", [False, True])
def test_the_last_look_is_taken_under_a_hold_and_may_stop_the_move(
    kernel, agent, strategy, version, planned
):
    def look():
        raise GuestinitError(f"held: {kernel.is_held(mount.transports[0])}")

    agent.start(strategy)
    kernel.server(A, B)
    mount = kernel.mount(A, version)
    with pytest.raises(GuestinitError, match="held: True"):
        agent.move(mount, B, planned=planned, last_look=look)
    assert_arrived(kernel, agent, mount, A)
    assert kernel.tables == {}


def test_a_redirect_is_put_back_after_a_flush_and_goes_with_its_mount(kernel, agent):
    server, mount = kernel.server(A), kernel.mount(A, "4.2")
    server.addresses = {B}
    agent.move(mount, B)

    kernel.flush_ruleset()
    assert (kernel.reached(mount), agent.sees(mount).route.condition) == ({None}, "disturbed")
    agent.move(mount, B)
    assert_arrived(kernel, agent, mount, B)

    kernel.unmount(mount)
    agent.tidy()
    assert (kernel.tables, kernel.dead_ends) == ({}, {})


@each_way
@pytest.mark.parametrize("way", [(A, B), (A, B, C), (A, B, A)], ids=["first", "second", "home"])
@pytest.mark.parametrize("planned", [False, True])
def test_a_kill_at_each_step_is_made_good(kernel, agent, strategy, version, way, planned):
    kill_at_each_step(kernel, agent, strategy, version, way, planned, lambda: None)


@each_way
def test_so_is_one_after_which_every_file_is_lost(kernel, agent, strategy, version):
    kill_at_each_step(kernel, agent, strategy, version, (A, B), False, agent.lose_files)


def kill_at_each_step(kernel, agent, strategy, version, way, planned, after_the_kill):
    first, *earlier, last = way
    server = kernel.server()
    for steps in count():
        agent.start(strategy)
        server.addresses = set(way)
        mount = kernel.mount(first, version, nconnect=2)
        for address in earlier:
            agent.move(mount, address)
        server.addresses = set(way) if planned else {last}
        kernel.steps_left = steps
        try:
            agent.move(mount, last, planned=planned, is_same_server=True)
        except KilledError as killed:
            step = f"step {steps}, {killed}"
        else:
            assert steps > 3
            return

        after_the_kill()
        agent.start(strategy)
        agent.tidy()
        if not (seen := agent.sees(mount)).route.is_whole or seen.address != last:
            agent.move(mount, last)
        assert kernel.reached(mount) == {last}, step
        assert_arrived(kernel, agent, mount, last)

        kernel.unmount(mount)
        agent.tidy()
        assert (kernel.redirects(), kernel.dead_ends) == ({}, {}), step
        kernel.flush_ruleset()
        kernel.tracked.clear()


def test_finishing_a_move_recovers_the_replies_that_it_cuts_off(kernel, agent, monkeypatch):
    kernel.server(A, B)
    agent.start("redirect")
    mount, recovered = kernel.mount(A), []
    monkeypatch.setattr(resend, "recover", lambda *_: recovered.append(True))
    monkeypatch.setattr(mover, "_FIRST_RESENDS", 60)
    agent.move(mount, B)
    assert not recovered
    agent.move(mount, B)
    assert recovered


def test_conntracks_failure_is_told_and_made_good_and_stops_no_move(kernel, agent, caplog):
    server, mount = kernel.server(A), kernel.mount(A, "4.2")
    server.addresses, kernel.failing = {B}, {"conntrack"}
    agent.brand.move([agent.plan(mount, B)])
    assert_arrived(kernel, agent, mount, B)
    assert "No buffer space" in caplog.text and A in kernel.tracked.values()
    with pytest.raises(GuestinitError, match="No buffer space"):
        agent.tidy()

    kernel.failing = set()
    agent.tidy()
    assert set(kernel.tracked.values()) == {B}
    kernel.failing = {"conntrack"}
    agent.tidy()  # which has no more use for it


def test_a_redirect_that_cannot_be_removed_is_told_of_and_removed_next_time(kernel, agent):
    server, mount = kernel.server(A), kernel.mount(A, "4.2")
    server.addresses = {B}
    agent.move(mount, B)
    kernel.unmount(mount)
    kernel.failing = {"nft"}
    with pytest.raises(GuestinitError, match="nft refused"):
        agent.tidy()
    kernel.failing = set()
    agent.tidy()
    assert (kernel.tables, kernel.dead_ends) == ({}, {})


def test_a_stage_that_was_left_is_cleared_and_until_then_holds_nothing_up(
    kernel, agent, monkeypatch
):
    def unmount(path, _):
        if is_busy:
            raise OSError(errno.EBUSY, "Device or resource busy")
        os.remove(f"{path}/file")
        kernel.unmount(left)

    server, mount = kernel.server(A), kernel.mount(A, "4.2")
    server.addresses = {B}
    agent.move(mount, B)
    (stage := agent.brand.staging / "0-abc").mkdir(parents=True)
    (stage / "file").touch()
    left, is_busy = kernel.mount(B), True
    left.path = str(stage)
    kernel.unmount(mount)
    monkeypatch.setattr(libc, "unmount", unmount)

    with pytest.raises(OSError):
        agent.tidy()
    assert (kernel.tables, os.listdir(stage)) == ({}, ["file"])
    is_busy = False
    agent.tidy()
    assert (kernel.mounts, stage.exists()) == ([], False)
