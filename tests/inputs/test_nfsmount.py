import pytest

from guestinit.linux import nfsmount
from guestinit.model import Volume

CONF = """
[ NFSMount_Global_Options ]
Defaultvers=4
Rsize=32k   # a remark
Ac=False
Background=True
[ Server "Files.example.test" ]
Nfsvers=3
rsize = 8k
Lock=False
[MountPoint "/mnt/special"]
Rsize=4096
; Port=1
"""


@pytest.mark.parametrize(
    ("host", "mountpoint", "options", "added"),
    [
        ("other.test", "/mnt/a", (), "rsize=32768 noac"),
        ("files.example.test", "/mnt/a", (), "vers=3 rsize=8192 nolock noac"),
        ("files.example.test", "/mnt/special", (), "rsize=4096 vers=3 nolock noac"),
        ("files.example.test", "/mnt/special", ("vers=4.1", "rsize=1024", "lock"), "noac"),
    ],
)
def test_the_nearest_section_wins_and_the_volume_over_all(host, mountpoint, options, added):
    volume = Volume("data", host, "/data", mountpoint, options=options)
    assert nfsmount.defaults(nfsmount.parse(CONF), volume) == tuple(added.split())


def test_a_pin_keeps_the_section_of_the_servers_name():
    volume = Volume("data", "files.example.test", "/data", "/mnt/a").pinned("192.0.2.1")
    assert "vers=3" in nfsmount.defaults(nfsmount.parse(CONF), volume)


def test_drop_ins_are_read_as_people_save_them(tmp_path):
    (tmp_path / "etc/nfsmount.conf.d").mkdir(parents=True)
    (tmp_path / "etc/nfsmount.conf").write_text('[Server "a"]\nport=1')
    (tmp_path / "etc/nfsmount.conf.d/b.conf").write_text('\ufeff[Server "a"]\r\nport=2\r\n')
    volume = Volume("data", "a", "/data", "/mnt/a")
    assert nfsmount.defaults(nfsmount.read(tmp_path), volume) == ("port=2",)
