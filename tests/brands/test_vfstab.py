"""The platform's lines in a native zone's vfstab."""

import os
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guestinit.errors import GuestinitError
from guestinit.illumos import vfstab
from guestinit.model import MountTable, Volume
from tests.standins.zone import mdata_fetch, nfs_client_mounts

OTHERS = (
    "# caf\u00e9\r\n"
    "/proc\t-\t/proc\tproc\t-\tno\t-\n"
    "swap        -   /tmp                tmpfs    -   yes    size=1024m\n"
    "198.51.100.1:/backup - /backup nfs - yes rw\n"
    "#192.0.2.9:/exports/data - /data nfs - yes rw\n"
)
DATA = Volume("data", "192.0.2.11", "/exports/data", "/data")


def listed(address, mountpoint="/data"):
    return [{"nfsvolume": f"{address}:/exports/data", "mountpoint": mountpoint}]


def test_a_repair_lasts_when_the_platform_runs_again_and_uninstalling_undoes_it(smartos):
    original = mdata_fetch(OTHERS, listed("192.0.2.10"))
    smartos.write("etc/vfstab", original)
    smartos.brand.tidy([DATA], MountTable())

    repaired = smartos.read("etc/vfstab")
    assert repaired.startswith(OTHERS)
    assert nfs_client_mounts(repaired) == ["198.51.100.1:/backup"]
    assert mdata_fetch(repaired, listed("192.0.2.10")) == repaired

    # An operator corrects sdc:volumes, and the platform adds a second line.
    smartos.write("etc/vfstab", mdata_fetch(repaired, listed("192.0.2.11")))
    smartos.brand.tidy([DATA], MountTable())
    assert nfs_client_mounts(smartos.read("etc/vfstab")) == ["198.51.100.1:/backup"]

    smartos.brand.uninstall()
    assert smartos.read("etc/vfstab") == mdata_fetch(original, listed("192.0.2.11"))


def test_nothing_is_written_when_nothing_changes_or_no_volume_is_known(smartos):
    path = smartos.write("etc/vfstab", mdata_fetch(OTHERS, listed("192.0.2.10")))
    smartos.brand.tidy([DATA], MountTable())
    before = path.stat()
    smartos.brand.tidy([DATA], MountTable())
    smartos.brand.tidy([], MountTable())
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_the_files_bytes_mode_and_link_are_kept(smartos):
    line = b"192.0.2.10:/exports/data - /data nfs - yes ro"
    real = smartos.write("etc/vfstab.real", b"# \xff\xfe\n" + line)
    real.chmod(0o640)
    (smartos.root / "etc/vfstab").symlink_to("vfstab.real")
    smartos.brand.tidy([DATA], MountTable())
    assert real.read_bytes().endswith(b"\n192.0.2.10:/exports/data - /data nfs - no ro")
    assert stat.S_IMODE(real.stat().st_mode) == 0o640
    smartos.brand.uninstall()
    assert real.read_bytes() == b"# \xff\xfe\n" + line


def test_a_full_disk_leaves_the_file_whole(smartos, monkeypatch):
    original = mdata_fetch(OTHERS, listed("192.0.2.10"))
    smartos.write("etc/vfstab", original)

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(GuestinitError, match="vfstab: No space"):
        smartos.brand.tidy([DATA], MountTable())
    assert smartos.read("etc/vfstab") == original


def test_a_line_that_reaches_the_mountpoint_by_a_symlink_is_repaired(smartos):
    link, real = smartos.root / "data", str(smartos.root.resolve() / "srv")
    link.symlink_to(real)
    smartos.write("etc/vfstab", mdata_fetch(OTHERS, listed("192.0.2.10", link)))
    smartos.brand.tidy([DATA._replace(mountpoint=real)], MountTable())
    assert nfs_client_mounts(smartos.read("etc/vfstab")) == ["198.51.100.1:/backup"]


def test_the_platform_goes_on_mounting_where_guestinit_would_refuse(smartos):
    home = smartos.root.resolve() / "home"
    home.mkdir()
    volume = DATA._replace(mountpoint=f"{home}/data")
    original = mdata_fetch(OTHERS, listed("192.0.2.10", volume.mountpoint))
    smartos.write("etc/vfstab", original)
    smartos.brand.tidy([volume], MountTable())
    assert nfs_client_mounts(smartos.read("etc/vfstab")) == ["198.51.100.1:/backup"]
    home.chmod(0o777)
    smartos.brand.tidy([volume], MountTable())
    assert smartos.read("etc/vfstab") == original


def test_a_missing_vfstab_is_not_made(smartos):
    smartos.brand.tidy([DATA], MountTable())
    smartos.brand.uninstall()
    assert not (smartos.root / "etc/vfstab").exists()


@pytest.mark.parametrize("mountpoint", ["/data/", "//data", "/./data"])
def test_the_platform_copies_a_mountpoint_as_it_was_typed(mountpoint):
    text = mdata_fetch("", listed("192.0.2.10", mountpoint))
    assert nfs_client_mounts(vfstab.disable(text, {"/data"})) == []


@pytest.mark.parametrize(
    "line", ["h:/x\t-\t/data\tnfs\t-\tyes\trw\n", "h:/x - /data nfs - yes rw,bg\n"]
)
def test_an_administrators_line_on_the_same_mountpoint_stays(line):
    assert vfstab.disable(line, {"/data"}) == line


def test_a_line_edited_since_is_not_restored():
    edited = vfstab.disable("h:/x - /data nfs - yes rw\n", {"/data"}).replace("no rw", "no ro")
    assert vfstab.restore(edited) == "h:/x - /data nfs - no ro\n"


rows = st.builds(
    "{} - {} nfs - {} {}".format,
    st.sampled_from(["a:/x", "b:/x", "#a:/x", " a:/x"]),
    st.sampled_from(["/data", "/other", "/my data"]),
    st.sampled_from(["yes", "no"]),
    st.sampled_from(["rw", "ro", "rw\r"]),
)


@given(st.lists(rows | st.text(max_size=10), max_size=8).map("\n".join))
def test_any_table_comes_back_byte_for_byte(text):
    repaired = vfstab.disable(text, {"/data", "/my data"})
    assert vfstab.disable(repaired, {"/data", "/my data"}) == repaired
    assert vfstab.restore(repaired) == text
