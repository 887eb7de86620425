"""The Linux brand takes locks through a move, in a kernel that is kept in memory."""

from itertools import count

import pytest

from guestinit.errors import GuestinitError, LockedError
from guestinit.linux import libc
from tests.linux.kernel import KilledError

A, B, C = "192.0.2.10", "192.0.2.11", "192.0.2.12"
PLANNED = {"planned": True, "is_same_server": True}
THEIRS = (99, A, "192.0.2.3")  # another guest's lock


@pytest.fixture
def server(kernel):
    server = kernel.server(A, B, C)
    server.filed.add(THEIRS)
    return server


@pytest.fixture(params=["repoint", "redirect"])
def locked(request, kernel, agent, server):
    """A version 3 mount, with a lock."""
    agent.start(request.param)
    mount = kernel.mount(A)
    assert kernel.lock(mount)
    return mount


def test_a_planned_move_waits_for_a_moment_with_no_lock(kernel, agent, server, locked):
    with pytest.raises(LockedError, match=r"version 3 lock is held by writer \(77\)"):
        agent.move(locked, B, **PLANNED)
    assert (kernel.reached(locked), kernel.tables, len(server.filed)) == ({A}, {}, 2)

    kernel.unlock(locked)
    agent.move(locked, B, **PLANNED)
    assert (kernel.reached(locked), agent.is_stranded(locked)) == ({B}, False)
    assert kernel.lock(locked) and THEIRS in server.filed


def test_a_holder_that_lets_go_soon_is_waited_for_with_its_calls_untouched(kernel, agent, locked):
    def let_go(_):
        if locked.locks and kernel.now > began + 3:
            assert kernel.tables == {}
            kernel.unlock(locked)

    began, kernel.before_step = kernel.now, let_go
    agent.move(locked, B, **PLANNED)
    assert (kernel.reached(locked), agent.is_stranded(locked)) == ({B}, False)


def test_a_lock_that_is_taken_at_any_step_of_a_planned_move_is_not_stranded(
    kernel, agent, server, locked
):
    kernel.unlock(locked)
    outcomes = set()
    for late in count():
        steps, (here,) = count(), kernel.reached(locked)

        def take(_, steps=steps, late=late):
            if next(steps) == late:
                kernel.lock(locked)

        kernel.before_step = take
        try:
            agent.move(locked, B if here == A else A, **PLANNED)
            outcomes.add("moved")
        except LockedError:
            outcomes.add("waited")
        kernel.before_step = lambda _: None
        if next(steps) <= late:
            break
        if locked.locks:
            assert len(server.filed) == 2, f"the lock of step {late} was freed"
            kernel.unlock(locked)
        assert server.filed == {THEIRS}, f"the lock of step {late} was stranded"
    assert outcomes == {"moved", "waited"}


@pytest.mark.parametrize("is_same_server", [False, True])
def test_a_version_4_lock_goes_along_only_to_the_same_server(kernel, agent, server, is_same_server):
    mount = kernel.mount(A, "4.2")
    kernel.before_step = lambda step: step == "sleep" and kernel.lock(mount)
    if is_same_server:
        agent.move(mount, B, **PLANNED)
    else:
        with pytest.raises(LockedError, match="version 4 lock is held"):
            agent.move(mount, B, planned=True)
    assert mount.locks and kernel.reached(mount) == {B if is_same_server else A}


def test_the_next_mount_inherits_no_stranded_locks(kernel, agent, server, locked, monkeypatch):
    """Even if no survey comes between the two."""
    agent.move(locked, B)
    assert agent.is_stranded(locked)
    monkeypatch.setattr(libc, "unmount", lambda *_: kernel.unmount(locked))
    agent.brand.unmount(agent.sees(locked))
    assert kernel.lock(heir := kernel.mount(A), inode=13)
    assert not agent.is_stranded(heir)


def test_a_lock_that_an_outage_strands_is_freed_once_none_is_in_use(kernel, agent, server, locked):
    agent.move(locked, B)
    agent.start()
    assert agent.is_stranded(locked)
    with pytest.raises(LockedError):
        agent.brand.locks.free(agent.sees(locked))
    assert len(server.filed) == 2

    kernel.unlock(locked)
    assert not kernel.lock(locked)
    agent.brand.locks.free(agent.sees(locked))
    assert (server.filed, agent.is_stranded(locked)) == ({THEIRS}, False)
    assert kernel.lock(locked)


def test_a_kill_at_any_step_of_freeing_leaves_it_to_be_done_again(kernel, agent, server, locked):
    for steps in count():
        agent.move(locked, B if kernel.reached(locked) == {A} else A)
        kernel.unlock(locked)
        kernel.steps_left = steps
        try:
            agent.brand.locks.free(agent.sees(locked))
        except KilledError:
            agent.start(agent.brand.config.strategy)
        else:
            assert steps > 3
            return
        agent.brand.locks.free(agent.sees(locked))
        kernel.now += 31  # by when the dead agent's holds have lapsed
        assert server.filed == {THEIRS} and kernel.lock(locked), steps


def test_a_mount_that_has_never_locked_strands_nothing(kernel, agent, server):
    mount = kernel.mount(A)
    agent.move(mount, B)
    assert kernel.lock(mount) and not agent.is_stranded(mount)


def test_with_its_notes_lost_a_moved_mount_that_has_locked_counts_as_stranded(agent, locked):
    agent.move(locked, B)
    agent.lose_files()
    agent.start()
    assert agent.is_stranded(locked)


def test_behind_a_nat_no_lock_is_freed(kernel, agent, server, locked):
    kernel.nat = "the server sees this guest as 192.0.2.99"
    agent.move(locked, B)
    kernel.unlock(locked)
    with pytest.raises(GuestinitError, match="other guests' locks might be freed"):
        agent.brand.locks.free(agent.sees(locked))
    agent.move(locked, C, **PLANNED)
    assert (len(server.filed), agent.is_stranded(locked)) == (2, True)


def test_nor_is_one_said_to_be_where_statd_cannot_pass_the_news_on(kernel, agent, server, locked):
    kernel.has_udp = False
    agent.move(locked, B)
    kernel.unlock(locked)
    with pytest.raises(GuestinitError, match="takes no UDP"):
        agent.brand.locks.free(agent.sees(locked))
    agent.move(locked, C, **PLANNED)
    assert (len(server.filed), agent.is_stranded(locked)) == (2, True)


def test_nor_is_one_under_an_address_that_the_guest_has_lost(kernel, agent, server, locked):
    agent.tidy()
    kernel.address = "192.0.2.4"
    agent.tidy()
    assert (kernel.reached(locked), agent.is_stranded(locked)) == ({A}, True)
    kernel.unlock(locked)
    with pytest.raises(GuestinitError, match="which this guest has lost"):
        agent.brand.locks.free(agent.sees(locked))
    assert len(server.filed) == 2


def test_locks_are_reclaimed_from_a_server_that_restarted_elsewhere(kernel, agent, server, locked):
    server.restart()
    agent.move(locked, B)
    assert agent.brand.locks.reclaim(agent.sees(locked), b"root")
    assert (server.filed, agent.is_stranded(locked)) == ({(12, B, kernel.address)}, False)

    agent.move(locked, C)  # in the same grace period, when a second reclaim would be refused
    assert not agent.brand.locks.reclaim(agent.sees(locked), b"root")
    assert agent.is_stranded(locked)
