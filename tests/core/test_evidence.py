"""The search of /proc: what it finds, and when one serves several askers."""

import ctypes
import mmap
import os
import threading
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from guestinit.errors import HungError
from guestinit.linux import evidence, holders, mountinfo
from guestinit.linux.nfsfs import Superblock, Tables
from guestinit.model import Mount

MOUNT = Mount("/mnt/data", "/data", "192.0.2.1", "0:50")


@pytest.fixture
def searches(tmp_path, monkeypatch):
    """Asks at a time, of a mount table, and says how many searches there have been."""
    made, clock = [], SimpleNamespace(now=0)
    monkeypatch.setattr(evidence, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(evidence.child, "call", lambda _, __, f, *a: made.append(f) or f(*a))
    finder = evidence.Evidence(tmp_path)

    def ask(at, mount, silent_since=None):
        clock.now = at
        tables = Tables([mount], {}, {mount.device: Superblock(3, MOUNT.address, 2049, (1, 0))})
        assert list(finder.gather([mount], tables, silent_since)) == [mount]
        return len(made)

    return ask


def test_a_search_is_shared_only_while_it_is_fresh(searches):
    assert [searches(at, MOUNT) for at in (1, 1.4, 1.6)] == [1, 1, 2]


def test_one_that_began_in_the_servers_silence_serves_for_ten_seconds_of_it(searches):
    assert searches(1, MOUNT) == 1
    assert [searches(at, MOUNT, silent_since=2) for at in (3, 12, 14)] == [2, 2, 3]
    assert searches(15, MOUNT) == 4


def test_a_search_that_outlasts_its_time_gets_more_until_it_ends(searches, monkeypatch):
    def call(task, timeout, search, *arguments):
        if timeout < 30:
            raise HungError(task)
        return search(*arguments)

    monkeypatch.setattr(evidence.child, "call", call)
    for _ in range(2):
        with pytest.raises(HungError):
            searches(1, MOUNT)
    searches(1, MOUNT)


def test_that_time_is_bounded_and_shrinks_to_what_a_search_needs(searches, monkeypatch):
    given, takes = [], iter([3600] * 12 + [100, 5, 0, 0])

    def call(task, timeout, search, *arguments):
        given.append(timeout)
        if (took := next(takes)) > timeout:
            raise HungError(task)
        found = search(*arguments)
        return found._replace(began=found.ended - took)

    monkeypatch.setattr(evidence.child, "call", call)
    for at in range(16):
        with suppress(HungError):
            searches(at, MOUNT)
    assert (max(given), given[-4:]) == (160, [160, 160, 20, 10])


def test_a_move_needs_no_new_search_but_another_mount_does(searches):
    assert searches(1, MOUNT) == 1
    assert searches(1, MOUNT._replace(address="192.0.2.2")) == 1
    assert searches(1, MOUNT._replace(device="0:51")) == 2


def test_no_descriptor_is_left_out_though_two_have_one_name(tmp_path):
    files = {
        "exe": "/bin/app",
        "cwd": "/",
        "fd/0": "/dev/null",
        "fd/1": "pipe:[1]",
        "fd/2": "/data",
    }
    for pid, links in {"70": files, "71": files}.items():
        (tmp_path / pid / "fd").mkdir(parents=True)
        for name, target in links.items():
            (tmp_path / pid / name).symlink_to(target)
    found = sorted(use.path for use in holders.uses(holders.processes(tmp_path), []))
    assert found == sorted(["/", "/bin/app", "/data", "/dev/null"] * 2)


def test_a_process_that_only_maps_a_file_holds_its_mount(tmp_path):
    (tmp_path / "mapped").write_bytes(b"x")
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    with open(tmp_path / "mapped", "r+b") as file:  # Python's own mmap keeps a descriptor
        place = libc.mmap(None, 1, mmap.PROT_WRITE, mmap.MAP_SHARED, file.fileno(), 0)
    assert os.getpid() in [holder.pid for holder in holders.find(Path("/proc"), str(tmp_path), 60)]
    (found,) = [use for use in holders.uses(["/proc/self"], [b""]) if use.path == file.name]
    assert found.is_writing()
    libc.munmap(ctypes.c_void_p(place), 1)
    assert holders.find(Path("/proc"), str(tmp_path), 60) == []


def test_a_process_whose_map_cannot_be_read_hides_no_other(monkeypatch):
    never = threading.Event()

    def look(process, _):
        return [never.wait()] if process == "stuck" else [process]

    monkeypatch.setattr(holders, "_mappings", look)
    try:
        assert sorted(holders.uses(["a", "stuck", "b", "stuck"], [])) == ["a", "b"]
    finally:
        never.set()


@pytest.mark.parametrize(
    ("target", "path"),
    [("/mnt/data/a", "/data/a"), ("/mnt/data", "/data"), ("/view/b", "/data/in/b"), ("/x", "")],
)
def test_a_files_path_on_the_server_allows_for_bind_mounts(target, path):
    table = mountinfo.parse(
        "30 1 0:50 / /mnt/data rw - nfs4 192.0.2.1:/data rw\n"
        "31 1 0:50 / /view rw - nfs4 192.0.2.1:/data/in rw\n"
    )
    assert evidence._on_server(target, table) == path
