"""When one search of /proc serves several askers."""

import os
from types import SimpleNamespace

import pytest

from guestinit.linux import evidence
from guestinit.linux.nfsfs import Superblock, Tables
from guestinit.model import Mount

MOUNT = Mount("/mnt/data", "/data", "192.0.2.1", "0:50")


@pytest.fixture
def searches(tmp_path, monkeypatch):
    """Asks at a time, of a mount table, and says how many searches there have been."""
    made, tables, clock = [], [], SimpleNamespace()
    finder = evidence.Evidence(tmp_path, lambda: tables[-1])
    monkeypatch.setattr(evidence, "time", clock)
    monkeypatch.setattr(evidence.child, "call", lambda work, *_: made.append(work) or work())

    def ask(at, mount, let_in_at=None):
        times = iter([at])
        clock.monotonic = lambda: next(times, let_in_at or at)
        tables.append(
            Tables([mount], {}, {mount.device: Superblock(3, MOUNT.address, 2049, (1, 0))})
        )
        finder.note(tables[-1])
        assert list(finder.gather([mount])) == [mount.device]
        return len(made)

    return ask


def test_those_who_asked_during_a_search_share_it_however_long_they_queue(searches):
    assert searches(1, MOUNT, let_in_at=5) == 1
    assert searches(2, MOUNT, let_in_at=60) == 1
    assert searches(6, MOUNT) == 2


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
    for pid, links in {"2": {"cwd": "/kernel"}, "70": files, "71": files}.items():
        (tmp_path / pid / "fd").mkdir(parents=True)
        for name, target in links.items():
            (tmp_path / pid / name).symlink_to(target)
    found = sorted(map(os.readlink, evidence._links(tmp_path)))
    assert found == ["/", "/bin/app", "/data", "/data"]
