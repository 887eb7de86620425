"""mountinfo in both dialects, and mnttab."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guestinit.illumos import mnttab
from guestinit.linux import mountinfo

LINUX = "91 28 0:52 /sub /mnt/a\\040b ro,relatime shared:4 master:1 - nfs4 h:/x\\040y rw,vers=4.1\n"
LX = "24 15 301:4 / /mnt/team - files rw - nfs 192.0.2.13:/my data rw,vers=3,llock\n"
MNTTAB = "[2001:db8::1]:/data\t/mnt/team files\tnfs\tro,vers=4,xattr,dev=8b00003\t1700000009\n"

paths = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=20).map("/".__add__)


def test_linux_escapes_are_undone_and_every_field_is_read():
    options = {"rw": "", "vers": "4.1"}
    (line,) = mountinfo.parse(LINUX)
    assert line[:7] == ("0:52", "/sub", "/mnt/a b", "ro", "nfs4", "h:/x y", options)
    assert line[-4:] == (91, 28, ("ro", "relatime"), ("shared", "master"))


def test_lx_leaves_blanks_as_they_are():
    (line,) = mountinfo.parse(LX)
    assert (line.mountpoint, line.source) == ("/mnt/team - files", "192.0.2.13:/my data")
    assert (line.device, line.mode, line.options["llock"]) == ("301:4", "rw", "")


def test_a_read_only_superblock_makes_a_mount_read_only():
    assert mountinfo.parse("1 0 0:1 / /a rw - nfs h:/x ro,vers=3")[0].mode == "ro"


def test_a_mount_may_have_no_source():
    assert mountinfo.parse("1 0 0:1 / /a rw - tmpfs  rw")[0].source == ""


def test_every_line_of_this_hosts_table_is_read():
    with open("/proc/self/mountinfo") as file:
        text = file.read()
    assert len(mountinfo.parse(text)) == text.count("\n")


@pytest.mark.parametrize(
    ("source", "parts"),
    [
        ("192.0.2.1:/exports/data", ("192.0.2.1", "/exports/data")),
        ("[2001:db8::1]://a//b/", ("2001:db8::1", "/a/b")),
        ("2001:db8::1:/a", ("2001:db8::1", "/a")),
        ("nas:/", ("nas", "/")),
        ("nas:/a:/b", ("nas", "/a:/b")),
        ("nas:data", ("nas", "/data")),
        ("none", ("none", "/")),
    ],
)
def test_a_source_splits_into_host_and_export(source, parts):
    assert mountinfo.split_source(source) == parts


def test_mnttab_keeps_blanks():
    (line,) = mnttab.parse(MNTTAB)
    assert (line.source, line.mountpoint) == ("[2001:db8::1]:/data", "/mnt/team files")
    assert (line.device, line.mode, line.time) == ("8b00003", "ro", 1700000009)


@given(paths, paths)
def test_any_path_survives_linuxs_escaping(mountpoint, export):
    def escape(path):
        return re.sub(r"[ \t\n\\]", lambda match: f"\\{ord(match[0]):03o}", path)

    (line,) = mountinfo.parse(f"1 0 0:1 / {escape(mountpoint)} rw - nfs h:{escape(export)} rw\n")
    assert (line.mountpoint, line.source) == (mountpoint, f"h:{export}")


@given(paths.filter(lambda path: "\n" not in path))
def test_any_path_on_one_line_survives_mnttab(mountpoint):
    (line,) = mnttab.parse(f"h:/x\t{mountpoint}\tnfs\trw,dev=1\t5\n")
    assert line.mountpoint == mountpoint


@pytest.mark.parametrize(
    ("parse", "good"), [(mountinfo.parse, LINUX), (mountinfo.parse, LX), (mnttab.parse, MNTTAB)]
)
@given(st.integers(0, 90), st.integers(0, 20), st.text(" \t\n\\-:/,=[]0147rwo\x85٣", max_size=12))
def test_a_damaged_line_harms_no_other(parse, good, start, length, noise):
    damaged = good[:start] + noise + good[start + length :]
    lines = parse(f"{good}{damaged}\n{good}")
    assert [lines[0]] == [lines[-1]] == parse(good)
    for line in lines:
        assert line.mountpoint.startswith("/")
        assert mountinfo.split_source(line.source)[1].startswith("/")
