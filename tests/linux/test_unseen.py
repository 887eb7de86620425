"""Mounts that the mount table lacks, being detached, or that our network namespace's list does."""

import os
from types import SimpleNamespace

import pytest

from guestinit.linux import mounting, namespaces
from guestinit.model import Move

A, B, C = "192.0.2.10", "192.0.2.11", "192.0.2.12"
TABLE, LIST = "proc/self/mountinfo", "proc/fs/nfsfs/volumes"
FOREIGN = "it was made in another network namespace"


@pytest.fixture
def hide(kernel, monkeypatch):
    """Leaves a mount's line out of one of the kernel's files."""
    hidden, write = [], kernel._write

    def without_them(path, text):
        marks = [f" 0:{m.device} " for file, m in hidden if file == path and m in kernel.mounts]
        lines = text.splitlines(keepends=True)
        write(path, "".join(line for line in lines if not any(mark in line for mark in marks)))

    def hide(mount, file):
        hidden.append((file, mount))
        kernel.run()

    monkeypatch.setattr(kernel, "_write", without_them)
    return hide


@pytest.mark.parametrize(("version", "way"), [("3", "repoint"), ("4.2", "redirect")])
def test_a_detached_mount_is_known_as_before_through_restarts_and_moves(
    kernel, agent, hide, version, way
):
    kernel.server(A, B, C)
    mount = kernel.mount(A, version)
    before = agent.sees(mount)
    agent.tidy()
    hide(mount, TABLE)
    agent.start()
    (seen,) = agent.brand.survey().nfs
    assert seen.is_detached and seen._replace(mountpoint=seen.last_mountpoint) == before

    for address in (B, C, A):
        agent.brand.move([Move((seen,), address)])
        agent.tidy()
        agent.start()
        (seen,) = agent.brand.survey().nfs
        assert (seen.address, seen.route.way, seen.route.is_whole) == (address, way, True)
        assert kernel.reached(mount) == {address} and seen.is_detached


def test_another_file_system_with_its_number_is_not_taken_for_it(kernel, agent, hide):
    gone = kernel.mount(A)
    agent.tidy()
    kernel.unmount(gone)
    hide(heir := kernel.mount(B), TABLE)
    assert heir.device == gone.device
    assert [mount.mountpoint for mount in agent.brand.survey().nfs] == [""]


def test_one_that_we_have_forced_off_is_given_up(kernel, agent, hide, monkeypatch):
    mount = kernel.mount(A)
    monkeypatch.setattr(mounting, "force_off", lambda _: (agent.tidy(), hide(mount, TABLE)))
    agent.brand.unmount(agent.sees(mount), force=True)
    assert [mount.mountpoint for mount in agent.brand.survey().nfs] == [""]


@pytest.mark.parametrize("version", ["3", "4.2"])
def test_another_network_namespaces_mount_is_no_part_of_a_move(kernel, agent, hide, version):
    kernel.server(A, B)
    ours, theirs = kernel.mount(A, "4.2"), kernel.mount(A, version)
    hide(theirs, LIST)
    assert kernel.lock(theirs)
    agent.move(ours, B)
    seen = agent.sees(theirs)
    assert (seen.address, seen.group, seen.options.obstacle) == (A, "", FOREIGN)
    assert not agent.is_stranded(theirs)

    kernel.unmount(ours)
    agent.tidy()
    assert kernel.redirects() == {} and agent.brand.survey().vacancies == ()


def test_one_that_only_its_container_shows_is_found_even_if_it_came_late(
    kernel, agent, monkeypatch
):
    monkeypatch.setattr(namespaces, "time", SimpleNamespace(monotonic=lambda: kernel.now))
    kernel._write("sys/class/bdi/0:90/stable_pages_required", "0")
    kernel._write("proc/7/mountinfo", "")
    for process in ("self", "7"):
        (kernel.root / f"proc/{process}/ns").mkdir()
        os.symlink("user:[1]", kernel.root / f"proc/{process}/ns/user")
    os.symlink("mnt:[2]", kernel.root / "proc/7/ns/mnt")
    assert agent.brand.survey().nfs == ()

    kernel._write("proc/7/mountinfo", f"9 1 0:90 / /data rw - nfs4 nas:/data rw,addr={A}\n")
    kernel.now += 30
    (seen,) = agent.brand.survey().nfs
    assert (seen.mountpoint, seen.options.obstacle) == (f"{kernel.root}/proc/7/root/data", FOREIGN)
