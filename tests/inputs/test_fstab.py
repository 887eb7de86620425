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


CONTEXT = 'context="system_u:object_r:nfs_t:s0:c1,c2"'


@pytest.mark.parametrize(
    ("line", "options", "note"),
    [
        ("a:/x /mnt/x nfs user 0 0", "nosuid nodev noexec", "flags that user implies"),
        ("a:/x /mnt/x nfs users,exec", "nosuid nodev exec", "flags that users implies"),
        ("a:/x /mnt/x nfs exec,user", "noexec nosuid nodev", "flags that user implies"),
        ("a:/x /mnt/x nfs owner", "nosuid nodev", "flags that owner implies"),
        ("a:/x /usr/sap/trans nfs hard,vers=3", "hard vers=3", None),
        ("a:/x /usr/local nfs defaults", "", None),
        (f"a:/x /mnt/x nfs {CONTEXT},hard", f"{CONTEXT} hard", None),
        ("a:/x /mnt/x nfs v4.1,max_connect=2", "vers=4.1 max_connect=2", None),
        ("a:/x /mnt/x nfs soft,hard", "hard", None),
        ("a:/x - /mnt/x nfs - yes forcedirectio", "forcedirectio", None),
        ("a:/x /mnt/x nfs4 addr=192.0.2.1,clientaddr=192.0.2.2", "vers=4", "left out addr="),
        ("a:/x /mnt/x nfs xprtsec=tls", "xprtsec=tls", "following it needs nftables"),
        ("a:/x /mnt/x nfs udp", "proto=udp", "not followed if it moves: it uses UDP"),
        ("[fe80::1%eth0]:/x /mnt/x nfs", "", "link-local"),
        ("a:/x /mnt/x nfs sec=krb5p", "sec=krb5p", "following it needs nftables"),
        ("a:/x,y /mnt/x nfs x-systemd.requires=vpn.service", "", "left out x-systemd.requires"),
    ],
)
def test_a_line_keeps_its_meaning_and_what_changes_is_named(tmp_path, line, options, note):
    result = fstab.convert(line)
    (volume,) = wanted(tmp_path, result).volumes
    assert (volume.options, result.faults) == (tuple(options.split()), [])
    assert volume.nfsvolume == line.split()[0] and f" {volume.mountpoint} " in line
    assert [note in each for each in result.notes] == ([True] if note else [])


@pytest.mark.parametrize("kind", ["efs", "aznfs"])
def test_a_type_with_a_helper_of_its_own_is_named_as_left_out(kind):
    result = fstab.convert(f"a:/ /mnt/cloud {kind} _netdev,tls 0 0")
    assert (result.tables, result.faults) == ([], [])
    assert ["left out /mnt/cloud" in note and kind in note for note in result.notes] == [True]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a:/b /mnt/b nfs remount", "does not make a new mount"),
        ("a:/b /mnt/b nfs vers=five", "vers is one of"),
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
