"""A failure is not read as an empty answer, or as a good one."""

import errno
import os

import pytest

from guestinit.errors import GuestinitError
from guestinit.linux import nfsfs
from guestinit.model import Mount, Move
from guestinit.nfs import confirm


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
