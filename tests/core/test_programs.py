"""A dead mount holds up neither the search for a program nor its start."""

import os
import subprocess
import sys

import pytest

from guestinit.runtime import programs
from tests.isolation import ISOLATED

# Nobody serves this FUSE mount, so any call on it waits until it is killed.
ON_A_DEAD_MOUNT = """
import ctypes, os, sys
from guestinit.errors import GuestinitError, HungError
from guestinit.runtime import child, programs

def error_of(argv, timeout, **more):
    try:
        child.run(argv, timeout, **more)
    except GuestinitError as error:
        return type(error)

here = os.getcwd()
dead = f"{here}/dead volume"
os.mkdir(dead)
os.mkdir("local")
os.symlink(f"{dead}/bin", "link")
os.symlink(f"{dead}/bin/true", "local/true")
with open("local/script", "w") as script:
    script.write(f"#!{here}/link/sh\\n")
os.chmod("local/script", 0o755)
try:
    options = b"fd=%d,rootmode=40000,user_id=0,group_id=0" % os.open("/dev/fuse", os.O_RDWR)
except OSError:
    sys.exit(77)
if ctypes.CDLL(None).mount(b"nas:/data", dead.encode(), b"fuse", ctypes.c_ulong(0), options):
    sys.exit(77)
"""
CASES = {
    "a folder in PATH": 'os.environ["PATH"] = f"{dead}/bin"',
    "a link to one": 'os.environ["PATH"] = f"{here}/link"',
    "a relative one": 'os.environ["PATH"] = "link"',
    "one that crosses it": 'os.environ["PATH"] = f"{dead}/../local"',
    "a link to a program": 'os.environ["PATH"] = f"{here}/local"',
    "a folder of libraries": 'os.environ["LD_LIBRARY_PATH"] = f"{dead}/lib"',
}


def on_a_dead_mount(folder, code):
    argv = [*ISOLATED, sys.executable, "-c", ON_A_DEAD_MOUNT + code]
    path = os.pathsep.join([os.getcwd(), os.environ["PYTHONPATH"]])
    environment = {**os.environ, "PYTHONPATH": path}
    result = subprocess.run(argv, cwd=folder, env=environment, timeout=120)
    if result.returncode == 77:
        pytest.skip("FUSE cannot be mounted here")
    assert result.returncode == 0


@pytest.mark.parametrize("case", CASES)
def test_a_program_is_found_and_run_past_a_dead_mount(tmp_path, case):
    code = f"""{CASES[case]}
assert programs.find("true").endswith("/bin/true")
assert child.run(["true"], 60).status == 0
assert child.run(["sh", "-c", "expr 1 + 1"], 60) == (0, "2")
assert error_of(["no-such-program"], 60) is GuestinitError
"""
    on_a_dead_mount(tmp_path, code)


def test_what_is_on_a_dead_mount_ends_by_its_deadline(tmp_path):
    code = """
os.environ["PATH"] = f"{dead}/bin"
assert error_of([f"{dead}/bin/stop"], 0.2) is HungError
assert error_of([f"{here}/local/script"], 0.2) is HungError
assert error_of(["stop-the-users"], 0.2, is_hook=True) is HungError
assert child.run(["true"], 60, is_hook=True).status == 0
"""
    on_a_dead_mount(tmp_path, code)


@pytest.mark.parametrize(
    ("table", "is_found"),
    [
        ("nas:/data {escaped} nfs4 rw,vers=4.2 0 0", False),
        ("nas:/data {folder} nfs rw 0 0", False),  # as LX writes it
        ("nas:/data\t{folder}\tnfs\txattr,dev=9000001\t1700000000", False),
        ("auto.tools {escaped} autofs rw 0 0", False),
        ("systemd-1 {escaped} autofs rw 0 0\n/dev/vdb {escaped} ext4 rw 0 0", True),
        ("nas:/root / nfs rw 0 0", True),
        ("nas:/data {escaped}2 nfs rw 0 0", True),
    ],
)
def test_which_folders_count_as_local(tmp_path, monkeypatch, table, is_found):
    (folder := tmp_path / "my tools").mkdir()
    (folder / "tool").touch(0o755)
    escaped = str(folder).replace(" ", "\\040")
    (tmp_path / "mounts").write_text(table.format(folder=folder, escaped=escaped))
    monkeypatch.setattr(programs, "_MOUNT_TABLE", tmp_path / "mounts")
    monkeypatch.setenv("PATH", str(folder))
    assert programs.find("tool") == (f"{folder}/tool" if is_found else None)
