"""The options that no kernel of the lab can mount with, as Linux's mount table shows them."""

import pytest

from guestinit.linux import nfsfs

LINE = "40 1 0:50 / /mnt rw - nfs files.example.test:/data rw,{},sec=sys,addr=192.0.2.10\n"
SUPERBLOCKS = {"0:50": nfsfs.Superblock(3, "192.0.2.10", 2049, (1, 1))}


@pytest.mark.parametrize(
    ("options", "obstacle"),
    [
        ("vers=3,proto=udp,mountproto=udp", "it uses UDP"),
        ("vers=3,proto=udp6", "it uses UDP"),
        ("vers=4.2,proto=rdma,port=20049", "it uses RDMA"),
        ("vers=3,proto=rdma6,mountproto=tcp6", "it uses RDMA"),
        ("vers=2,proto=tcp", "it uses NFS version 2"),
        ("vers=3,proto=tcp,mountproto=udp", ""),
    ],
)
def test_each_has_its_reason(options, obstacle):
    (mount,) = nfsfs.parse_mounts(LINE.format(options).encode(), SUPERBLOCKS).nfs
    assert mount.options.obstacle == obstacle
