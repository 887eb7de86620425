import pytest

from guestinit.inputs import fstab, settings, volumes
from guestinit.model import LOCAL, Volume, Wanted

FSTAB = r"""
# server:/old /old nfs defaults 0 0
UUID=0a1b / ext4 errors=remount-ro 0 1
Files.example.test:/srv/data/ /mnt/data nfs rw,bg,nfsvers=3,_netdev 0 0  # shared
[2001:db8::1]:/a\040b	/srv/My\040"data"	nfs4	ro,noauto,x-systemd.automount
192.0.2.1:/more /srv/data nfs
192.0.2.1:/rare /mnt/rare nfs noauto 0 0
"""
VFSTAB = """\
#device device mount FS fsck mount mount
/proc - /proc proc - no -
192.0.2.10:/exports/data - /data nfs - yes ro,llock
192.0.2.10:/exports/logs - /logs nfs - yes -
192.0.2.10:/exports/rare - /rare nfs - no -
"""


def wanted(tmp_path, result):
    (tmp_path / "config.toml").write_text(result.toml(), encoding="utf-8")
    return volumes.merge([(LOCAL, settings.load(tmp_path / "config.toml").volumes)], {})


def test_an_fstab_becomes_configuration_that_loads(tmp_path):
    result = fstab.convert(FSTAB)
    assert wanted(tmp_path, result) == Wanted(
        (
            Volume("data", "files.example.test", "/srv/data", "/mnt/data", "rw", ("vers=3",)),
            Volume("My-data", "2001:db8::1", "/a b", '/srv/My "data"', "ro", ("vers=4",)),
            Volume("data-2", "192.0.2.1", "/more", "/srv/data"),
        )
    )
    assert result.faults == []
    assert "line 4: left out bg" in result.notes[0]
    assert "line 7: skipped /mnt/rare" in result.notes[-1]


def test_a_vfstab_does_too(tmp_path):
    assert wanted(tmp_path, fstab.convert(VFSTAB)).volumes == (
        Volume("data", "192.0.2.10", "/exports/data", "/data", "ro", ("nolock",)),
        Volume("logs", "192.0.2.10", "/exports/logs", "/logs"),
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a:/b /usr nfs defaults", "system directory"),
        ("a:/b /mnt/b nfs udp", "TCP"),
        ("a:/b /mnt/my data nfs defaults", r"\040"),
        ("a:/b /mnt/b nfs hard, ro 0 0", "no spaces"),
        ("a:/b - /mnt/b nfs - yes", "7 fields"),
        ("a:/b /mnt/good nfs", "line 1 has the same mountpoint"),
    ],
)
def test_a_line_that_cannot_be_converted_is_named_and_stops_no_other(line, cause):
    result = fstab.convert(f"a:/good /mnt/good nfs\n{line}")
    (fault,) = result.faults
    assert fault.startswith("line 2: ") and cause in fault
    assert [table["name"] for table in result.tables] == ["good"]
