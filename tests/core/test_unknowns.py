"""A failure is not read as an empty answer, or as a good one."""

import errno
import os
from types import SimpleNamespace

import pytest

from guestinit.errors import GuestinitError
from guestinit.linux import nfsfs, redirect
from guestinit.model import Mount, Move
from guestinit.nfs import confirm
from guestinit.runtime import child
from guestinit.runtime.store import Store

RULES = {"192.0.2.1": redirect.Rule("192.0.2.2", frozenset({2049}))}


def test_redirects_that_cannot_be_listed_are_neither_forgotten_nor_overwritten(
    monkeypatch, tmp_path
):
    redirects, works, written = redirect.Redirects(tmp_path, Store(tmp_path, "boot")), False, []
    redirects.subscription = SimpleNamespace(has_news=lambda: True)

    def nft(argv, *_):
        if not argv[1].startswith("list"):
            written.append(argv)
        listing = "table ip guestinit" if "tables" in argv[1] else redirect.render("ip", RULES)
        return child.Result(0, listing) if works else child.Result(1, "out of memory")

    monkeypatch.setattr(child, "run", nft)
    with pytest.raises(GuestinitError, match="out of memory"):
        redirects.rules()
    works = True
    assert redirects.rules() == RULES
    works = False
    with pytest.raises(GuestinitError, match="unknown"):
        redirects.point({"192.0.2.3": Move((), "192.0.2.4")}, hurry=list)
    assert (redirects.rules(), written) == (RULES, [])


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO, errno.ETIMEDOUT])
def test_an_error_does_not_confirm_a_move(monkeypatch, code):
    def statvfs(_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "statvfs", statvfs)
    with pytest.raises(GuestinitError, match=os.strerror(code)):
        confirm.await_io([Move([Mount("/mnt/data", "/data", "192.0.2.1", "0:50")], "192.0.2.2")])


@pytest.mark.parametrize(("order", "cover"), [(1, "tmpfs"), (-1, "")])
def test_only_a_later_mount_covers_a_volume(order, cover):
    rows = ["30 1 0:50 / /mnt rw - nfs 192.0.2.1:/data rw", "31 1 0:51 / /mnt rw - tmpfs tmpfs rw"]
    (mount,) = nfsfs.parse_tables("\n".join(rows[::order]).encode(), "").mounts
    assert mount.covered_by == cover
