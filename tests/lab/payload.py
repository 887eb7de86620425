"""What the guest gets from the checkout at each boot: a tar, which it unpacks in /opt/lab."""

import contextlib
import shutil
import subprocess
import tarfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
FOLDERS = ["guestinit", "brands", "tests/lab/inside", "tests/standins"]


def pack(image, folder):
    tree = folder / "payload"
    for name in FOLDERS:
        if (CHECKOUT / name).exists():
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(CHECKOUT / name, tree / name, symlinks=True, ignore=ignore)
    compile_bytecode(image / "python", tree)
    with tarfile.open(folder / "payload.tar", "w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(tree, "opt/lab", filter=owned_by_root)
    shutil.rmtree(tree)
    return folder / "payload.tar"


def owned_by_root(member):
    member.uid = member.gid = 0
    member.uname = member.gname = "root"
    return member


def compile_bytecode(python, tree):
    """Uses the guest's own Python. On a host that cannot run it, the guest compiles, slowly."""
    loader = [python / "lib/ld-linux-x86-64.so.2", "--library-path", python / "lib"]
    compileall = ["-S", "-m", "compileall", "-qq", "-d", "/opt/lab", tree]
    with contextlib.suppress(OSError):
        subprocess.run(
            [*loader, python / "bin/python3", *compileall], env={"PYTHONHOME": str(python)}
        )
