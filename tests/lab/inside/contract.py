"""What every brand must do with a real NFS server: contract.py BRAND ADDRESS SECOND_ADDRESS.

The server exports /exports/data and /exports/other at both addresses. The clauses run in turn,
in one process, since starting Python is slow here, and each leaves nothing mounted.
"""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

from guestinit import brands
from guestinit.config import Config
from guestinit.errors import BusyError, GuestinitError
from guestinit.model import Holder, Move, Offer, Volume

NAME, ADDRESS, SECOND = sys.argv[1:]
DATA = Volume("data", "never-looked-up.test", "/exports/data", "/mnt/team files é")
brand = brands.load(Config(brand=NAME))


@contextmanager
def raises(kind):
    try:
        yield
    except kind:
        return
    raise AssertionError(f"no {kind.__name__}")


@contextmanager
def mounted(volume=DATA, address=ADDRESS, version=3):
    os.makedirs(volume.mountpoint, exist_ok=True)
    brand.mount(volume, address, Offer(version))
    mount = brand.observe().nfs[-1]
    yield mount
    brand.unmount(mount)
    assert mount.mountpoint not in [m.mountpoint for m in brand.observe().nfs]
    assert not os.path.ismount(volume.mountpoint)


def it_knows_its_machine():
    machine, again = brand.machine(), brands.load(Config(brand=NAME)).machine()
    assert machine.identity and machine.boot
    assert (machine.identity, machine.boot) == (again.identity, again.boot)
    assert 0 <= machine.started <= time.monotonic()
    assert brand.metadata_transport().startswith(("unix:/", "serial:/"))


def its_tools_are_there():
    assert brand.name == NAME
    assert brand.lack() is None
    assert brand.checks()
    assert [check for check in brand.checks() if not check.ok] == []
    assert brand.observe().nfs == ()
    assert {"/", "/proc"} <= brand.observe().others.keys()


def it_mounts_what_it_is_told_and_sees_it():
    for version in brand.versions:
        with mounted(version=version) as mount:
            seen = (mount.mountpoint, mount.export, mount.address, mount.mode, mount.version)
            assert seen == (DATA.mountpoint, DATA.export, ADDRESS, "rw", version), mount
            with open(f"{DATA.mountpoint}/written", "a") as file:
                file.write(str(version))


def read_only_is_read_only_and_file_systems_differ():
    other = DATA._replace(export="/exports/other", mountpoint="/mnt/other", mode="ro")
    with mounted() as first, mounted(other, SECOND) as second:
        assert brand.observe().nfs[-1].address == SECOND
        assert (second.mode, first.device == second.device) == ("ro", False)
        with raises(OSError):
            os.mkdir("/mnt/other/refused")


def a_refused_mount_is_an_error():
    with raises(GuestinitError):
        brand.mount(DATA._replace(export="/exports/none"), ADDRESS, Offer(3))
    assert brand.observe().nfs == ()


def a_busy_mount_stays_and_its_users_are_named():
    with (
        mounted() as mount,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, cwd=DATA.mountpoint) as user,
    ):
        with raises(BusyError):
            brand.unmount(mount)
        assert list(brand.holders(mount)) == [Holder(user.pid, "cat")]
        assert os.path.ismount(DATA.mountpoint)


def it_moves_live():
    with mounted() as mount:
        brand.move([Move((mount,), SECOND)])
        assert brand.observe().nfs[0].address == SECOND
    brand.tidy((), brand.observe())
    assert not brand.leftovers()


def sealing_can_be_undone():
    brand.seal(DATA.mountpoint, True)
    brand.seal(DATA.mountpoint, False)
    os.mkdir(f"{DATA.mountpoint}/local")
    os.rmdir(f"{DATA.mountpoint}/local")


for clause in [
    it_knows_its_machine,
    its_tools_are_there,
    it_mounts_what_it_is_told_and_sees_it,
    read_only_is_read_only_and_file_systems_differ,
    a_refused_mount_is_an_error,
    a_busy_mount_stays_and_its_users_are_named,
    it_moves_live,
    sealing_can_be_undone,
]:
    print(clause.__name__, flush=True)
    clause()
