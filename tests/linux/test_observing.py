"""A look may be slow, and runs beside moves and other looks."""

import fcntl
import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from guestinit.linux import locktable, mountinfo, nfsfs
from tests.linux.kernel import HOLDER

A, B, C = "192.0.2.10", "192.0.2.11", "192.0.2.12"


@pytest.fixture
def look_across(agent, monkeypatch):
    """Takes a look whose mount table is from before some work, and which ends after it."""

    def look_across(work):
        read = nfsfs.read_tables

        def slowly(root):
            tables = read(root)
            monkeypatch.setattr(nfsfs, "read_tables", read)
            work()
            return tables

        monkeypatch.setattr(nfsfs, "read_tables", slowly)
        agent.brand.survey()

    return look_across


def test_observing_notes_nothing_and_asks_no_server(kernel, agent):
    server, mount = kernel.server(A), kernel.mount(A)
    assert kernel.lock(mount)
    agent.brand.locks.reclaim(agent.sees(mount), b"root")
    server.restart()
    agent.start()  # which has not just met that server, and acts once it has met another
    kernel.server(B)
    agent.brand.locks.reclaim(agent.sees(kernel.mount(B)), b"root")
    (kernel.root / "dev").mkdir()
    (kernel.root / "dev/kmsg").write_text(f"4,9,1,-;lockd: failed to reclaim lock for pid {HOLDER}")
    steps = len(kernel.steps)

    agent.brand.observe()
    assert kernel.steps[steps:] == []
    assert agent.brand.survey().lost_locks and "save" in kernel.steps[steps:]


def test_a_slow_look_does_not_forget_which_transports_a_move_took(kernel, agent, look_across):
    kernel.server(A, B, C)
    resident = kernel.mount(B)
    look_across(lambda: agent.move(kernel.mount(A), B))
    agent.move(visitor := kernel.mounts[-1], C)
    assert (kernel.reached(visitor), kernel.reached(resident)) == ({C}, {B})


def test_a_transport_whose_name_is_used_again_moves_with_its_new_mount(kernel, agent):
    kernel.server(A, B, C)
    agent.move(gone := kernel.mount(A), B)
    kernel.unmount(gone)
    agent.tidy()
    heir, other = kernel.mount(B), kernel.mount(A)
    agent.move(heir, C)
    assert (kernel.reached(heir), kernel.reached(other)) == ({C}, {A})


@pytest.mark.parametrize("strategy", ["repoint", "redirect"])
def test_a_slow_look_does_not_take_a_clean_move_for_one_that_strands_locks(
    kernel, agent, look_across, strategy
):
    agent.start(strategy)
    kernel.server(A, B)
    mount = kernel.mount(A)
    assert kernel.lock(mount)
    kernel.unlock(mount)
    look_across(lambda: agent.move(mount, B, planned=True, is_same_server=True))
    assert not agent.is_stranded(mount)


def test_the_holders_of_many_locks_are_found_with_one_reading_of_the_mounts(tmp_path, monkeypatch):
    parsed = []
    monkeypatch.setattr(mountinfo, "parse", lambda text: parsed.append(text) or [])
    monkeypatch.setattr(locktable.libc, "file_handle", lambda _: bytes(16))  # as NFS gives it
    with ExitStack() as stack:
        files = [stack.enter_context(open(tmp_path / str(n), "w")) for n in range(20)]
        for file in files:
            fcntl.lockf(file, fcntl.LOCK_EX)
        locks = locktable.parse(Path("/proc/locks").read_text())
        found = locktable._find(Path("/proc"), {lock for lock in locks if lock.pid == os.getpid()})
    assert (len(found), len(parsed)) == (len(files), 1)
