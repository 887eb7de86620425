"""What the zone brands ask of the native programs, and what they make of the answers."""

import ctypes
import errno
import fcntl
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from guestinit import brands
from guestinit.config import Config
from guestinit.errors import BusyError, ConfigError, GuestinitError, HungError
from guestinit.illumos import connections
from guestinit.illumos.options import translate
from guestinit.inputs import options as accepted
from guestinit.linux import libc
from guestinit.model import Holder, Mount, Offer, Volume
from guestinit.plan.actions import Remount, Unmount
from guestinit.volumes.apply import Performer
from tests.standins import illumos, zone

DATA = Volume("data", "nas.example.test", "/exports/data", "/mnt/team files")
V3 = Offer(3)


def mounted(guest):
    guest.brand.mount(DATA, "192.0.2.10", V3)
    (mount,) = guest.brand.observe().nfs
    return mount


def test_detection():
    assert brands.detect("Linux", "BrandZ virtual linux") == "lx"
    assert brands.detect("Linux", "#1 SMP Debian 6.1.0") == "kvm"
    assert brands.detect("SunOS", "joyent_20240101T000000Z") == "smartos"
    with pytest.raises(ConfigError, match="Darwin"):
        brands.detect("Darwin", "")
    with pytest.raises(ConfigError, match="kvm, lx, smartos"):
        brands.load(Config(brand="xen"))


@pytest.mark.parametrize(
    ("options", "offer", "expected"),
    [
        ("", V3, "vers=3,retry=0,rw,sec=sys"),
        ("", Offer(3, locks=False), "vers=3,retry=0,rw,sec=sys,llock"),
        ("lock", Offer(3, locks=False), "vers=3,retry=0,rw,sec=sys"),
        ("nolock,nodev", Offer(3, locks=False), "vers=3,retry=0,rw,llock,nodevices,sec=sys"),
        ("vers=4.1,nconnect=4,noatime,sec=krb5", Offer(4), "vers=4,retry=0,rw,sec=krb5"),
        ("proto=tcp6,port=2050,hard", V3, "vers=3,retry=0,rw,proto=tcp,port=2050,hard,sec=sys"),
    ],
)
def test_linux_options_are_translated(options, offer, expected):
    volume = DATA._replace(options=accepted.parse(options, True))
    assert translate(volume, "192.0.2.10", offer) == expected


@pytest.mark.parametrize("proto", ["tcp", "tcp6", "udp"])
@pytest.mark.parametrize("address", ["192.0.2.10", "2001:db8::7"])
def test_the_transport_is_named_for_the_family_of_the_address(smartos, proto, address):
    smartos.brand.mount(DATA._replace(options=(f"proto={proto}",)), address, V3)
    assert smartos.brand.observe().nfs[0].options.is_tcp == (proto != "udp")


def test_every_accepted_option_is_translated_left_out_or_refused_by_name():
    every = [*accepted._FLAGS, *(f"{name}={most}" for name, (_, most) in accepted._RANGES.items())]
    every += [f"{name}={value}" for name, values in accepted._CHOICES.items() for value in values]
    refused = set()
    for option in every:
        try:
            listed = translate(DATA._replace(options=(option,)), "192.0.2.10", V3)
        except GuestinitError as error:
            assert option in str(error)
            refused.add(option)
        else:
            assert all(map(zone.OPTION.fullmatch, listed.split(","))), option
    assert {"sync", "lookupcache=none"} <= refused


def test_a_mount_is_made_by_address_in_one_attempt(any_zone):
    any_zone.brand.mount(DATA._replace(mode="ro", options=("port=2050",)), "2001:db8::7", Offer(4))
    assert any_zone.calls()[-1].endswith(
        "-o vers=4,retry=0,ro,port=2050,sec=sys [2001:db8::7]:/exports/data /mnt/team files"
    )
    mount = Mount("/mnt/team files", "/exports/data", "2001:db8::7", "8b00002", "ro", 4, port=2050)
    assert any_zone.brand.observe().nfs == (mount._replace(host=mount.address),)


def test_a_refused_mount_gives_the_programs_words(any_zone):
    any_zone.faults(refusal="192.0.2.10:/exports/data: Permission denied")
    with pytest.raises(GuestinitError, match=r"Permission denied$"):
        mounted(any_zone)
    with pytest.raises(GuestinitError, match="rpcbind"):
        any_zone.brand.mount(DATA, "192.0.2.10", Offer(3, mountd_port=1892))


def test_the_table_decides_whatever_the_exit_status(any_zone):
    program = next(iter(zone.PROGRAMS[any_zone.name]))
    script = any_zone.read(program)
    any_zone.write(program, "#!/bin/sh\nexit 0\n")
    with pytest.raises(GuestinitError, match="cannot mount"):
        mounted(any_zone)
    any_zone.write(program, script.replace("exec ", "") + "exit 33\n")
    assert mounted(any_zone).address == "192.0.2.10"


def test_a_silent_server_ends_the_attempt(any_zone):
    any_zone.faults(silent=["192.0.2.10"])
    any_zone.brand.mount_timeout = 0.3
    with pytest.raises(HungError):
        mounted(any_zone)


def test_a_mount_that_covers_ours_is_not_unmounted(any_zone):
    mount = mounted(any_zone)
    cover = f"swap\t{mount.mountpoint}\ttmpfs\trw,dev=89c0035\t1700000020\n"
    any_zone.write("etc/mnttab", any_zone.read("etc/mnttab") + cover)
    action = Unmount(mount.address, "no longer listed", mount)
    with pytest.raises(GuestinitError, match="on top"):
        Performer(any_zone.brand, None, None).perform([action], None)


def test_the_metadata_socket_is_waited_for_only_in_a_zone(any_zone):
    socket = any_zone.root / zone.SOCKETS[any_zone.name]
    assert any_zone.brand.metadata_transport() == f"unix:{socket}"
    socket.parent.rmdir()
    assert any_zone.brand.metadata_transport() == "none"


def test_a_missing_mount_program_is_named(any_zone):
    program = next(iter(zone.PROGRAMS[any_zone.name]))
    assert any_zone.brand.lack() is None
    (any_zone.root / program).unlink()
    assert program in any_zone.brand.lack()


def test_a_zone_is_known_by_its_name(any_zone):
    assert any_zone.brand.machine().identity == zone.ZONE


# Native zones


def test_umount_is_not_waited_for_once_the_mount_is_gone(smartos):
    mount = mounted(smartos)
    smartos.faults(silent=["192.0.2.10"])
    started = time.monotonic()
    smartos.brand.unmount(mount)
    assert time.monotonic() - started < smartos.brand.unmount_timeout
    assert smartos.brand.observe().nfs == ()


def test_unwritten_data_is_given_up_only_by_force(smartos):
    mount = mounted(smartos)
    smartos.faults(unwritten=[mount.mountpoint])
    smartos.brand.unmount_timeout = 0.5
    with pytest.raises(HungError):
        smartos.brand.unmount(mount)
    assert smartos.brand.observe().nfs == (mount,)
    assert not [call for call in smartos.calls() if call.startswith("umount -f")]

    smartos.brand.unmount_timeout = 30
    smartos.brand.unmount(mount, force=True)
    assert smartos.brand.observe().nfs == ()


def test_a_busy_mount_names_its_users_and_is_not_made_to_flush(smartos):
    mount = mounted(smartos)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as user:
        smartos.faults(users={mount.mountpoint: [user.pid]}, unwritten=[mount.mountpoint])
        with pytest.raises(BusyError):
            smartos.brand.unmount(mount)
        assert smartos.brand.holders(mount) == [Holder(user.pid, "cat")]


def test_a_mount_that_only_the_kernel_holds_is_busy(smartos):
    mount = mounted(smartos)
    smartos.faults(held=[mount.mountpoint])
    with pytest.raises(BusyError):
        smartos.brand.unmount(mount)


@pytest.mark.parametrize(
    ("state", "fix"),
    [("disabled", "svcadm enable"), ("maintenance", "svcs -xv"), (None, "install.sh")],
)
def test_doctor_names_the_fix_for_a_service(smartos, state, fix):
    smartos.faults(services={"svc:/site/guestinit:default": state})
    (failed,) = [check for check in smartos.brand.checks() if not check.ok]
    assert fix in failed.fix


# LX


def test_lx_reads_mountinfo_unless_mnttab_is_the_kernels(lx):
    lx.write("proc/self/mountinfo", "22 15 301:2 / /my data ro - nfs NAS.test:/x/ ro,vers=3\n")
    assert lx.brand.observe().nfs == ()
    lx.write("etc/mnttab", "left:/over\t/data\tnfs\trw,dev=1\t5\n")
    expected = Mount("/my data", "/x", "nas.test", "301:2", "ro", host="nas.test")
    assert lx.brand.observe().nfs == (expected,)


def test_lx_counts_uptime_from_the_zones_boot(lx):
    before = time.monotonic()
    assert before - 6 <= lx.brand.machine().started <= time.monotonic() - 4


@pytest.mark.parametrize("force", [False, True])
def test_lx_passes_no_flag_that_its_umount2_refuses(lx, monkeypatch, force):
    class Libc:
        prctl = libc._libc.prctl

        def umount2(self, path, flags):
            if flags != int(force) or path != os.fsencode(DATA.mountpoint):
                ctypes.set_errno(errno.EINVAL)
                return -1
            lx.write("etc/mnttab", zone.SYSTEM_MOUNTS)
            return 0

    monkeypatch.setattr(libc, "_libc", Libc())
    lx.brand.unmount(mounted(lx), force)
    assert lx.brand.observe().nfs == ()


def test_the_smartos_brand_loads_nothing_of_linux(smartos):
    program = f"""
import sys
from pathlib import Path
from guestinit import brands, config
brand = brands.load(config.Config(brand="smartos"), Path({str(smartos.root)!r}))
brand.machine(), brand.observe(), brand.checks()
print(*sorted(m for m in sys.modules if m.startswith(("guestinit.linux.", "ctypes", "pyroute2"))))
"""
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    # That one only parses text.
    assert loaded.stdout.split() == ["guestinit.linux.mountinfo"], loaded.stderr


@pytest.mark.parametrize("version", [3, 4])
def test_the_platforms_mount_has_the_version_that_nfsstat_shows(smartos, version):
    smartos.faults(version=version)
    line = "192.0.2.10:/a from /b\t/c from /d\tnfs\trw,dev=8b00009\t1700000020\n"
    smartos.write("etc/mnttab", zone.SYSTEM_MOUNTS + line)
    assert [smartos.brand.observe().nfs[0].version for _ in range(2)] == [version] * 2
    assert smartos.calls() == ["nfsstat -m"]


def test_users_are_still_named_after_a_failed_unmount(smartos):
    place = smartos.root.resolve() / "data"
    place.mkdir()
    smartos.brand.mount(DATA._replace(mountpoint=str(place)), "192.0.2.10", V3)
    (mount,) = smartos.brand.observe().nfs
    smartos.faults(held=[str(place)])
    with pytest.raises(BusyError):
        smartos.brand.unmount(mount)
    assert smartos.brand.holders(mount) == []
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as user:
        smartos.faults(users={str(place): [user.pid]})
        assert smartos.brand.holders(mount) == [Holder(user.pid, "cat")]


def test_our_own_question_does_not_make_a_mount_busy(smartos):
    place = smartos.root.resolve() / "data"
    place.mkdir()
    smartos.brand.mount(DATA._replace(mountpoint=str(place)), "192.0.2.10", V3)
    (mount,) = smartos.brand.observe().nfs
    smartos.faults(fuser_takes=1)
    with ThreadPoolExecutor() as pool:
        unmounting = pool.submit(smartos.brand.unmount, mount)
        time.sleep(0.7)
        smartos.brand.holders(mount)
        unmounting.result()
    assert smartos.brand.observe().nfs == ()


def test_a_native_zone_keeps_its_run_folder_in_memory():
    program = """
import os
os.uname = lambda: os.uname_result(["SunOS", "zone", "5.11", "joyent", "i86pc"])
from guestinit.inputs import settings
print(settings.load("/dev/null").run_dir)
"""
    shown = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (shown.stdout, shown.stderr) == ("/var/run/guestinit\n", "")


@pytest.mark.parametrize("address", ["192.0.2.10", "2001:db8::7"])
def test_a_native_zone_ends_connections_by_ioctl(smartos, monkeypatch, address):
    def abort(address):
        aborted.append(address)
        raise OSError(errno.ENOENT, "none matched")

    aborted = []
    smartos.write("dev/tcp", "")
    monkeypatch.setattr(fcntl, "ioctl", illumos.ioctl_of("smartos", abort))
    connections.abort(smartos.root, address)
    assert aborted == [address]


@pytest.fixture
def lx_unmounts(lx, monkeypatch):
    class Libc:
        prctl = libc._libc.prctl

        def umount2(self, path, _):
            rows = lx.read("etc/mnttab").splitlines(keepends=True)
            lx.write("etc/mnttab", "".join(r for r in rows if os.fsdecode(path) not in r))
            return 0

    monkeypatch.setattr(libc, "_libc", Libc())


@pytest.mark.parametrize("brand", zone.PROGRAMS)
@pytest.mark.parametrize(("mode", "beneath"), [(0o775, "a/b"), (0o757, "b"), (0o1777, "b")])
def test_a_mountpoint_that_a_user_could_swap_is_refused(request, brand, mode, beneath):
    any_zone = request.getfixturevalue(brand)
    home = any_zone.root.resolve() / "home"
    (home / beneath).mkdir(parents=True)
    home.chmod(mode)
    with pytest.raises(GuestinitError, match=f"can change {home},"):
        any_zone.brand.mount(DATA._replace(mountpoint=str(home / beneath)), "192.0.2.10", V3)
    assert any_zone.calls() == []


def test_a_remount_that_would_be_refused_unmounts_nothing(smartos):
    home = smartos.root.resolve() / "home"
    home.mkdir()
    volume = DATA._replace(mountpoint=f"{home}/data")
    smartos.brand.mount(volume, "192.0.2.10", V3)
    (mount,) = smartos.brand.observe().nfs
    home.chmod(0o777)
    with pytest.raises(GuestinitError, match="can change"):
        Performer(smartos.brand, None, None).perform([Remount("192.0.2.11", "", mount)], volume)
    assert smartos.brand.observe().nfs == (mount,)


def lock_manager(lx):
    return next(check for check in lx.brand.checks() if check.name == "lock manager")


@pytest.fixture
def answering(monkeypatch):
    monkeypatch.setattr("guestinit.brands.lx._is_up", lambda mount: True)


def test_lx_does_not_wait_for_a_silent_server_to_start_its_lock_manager(lx):
    lx.brand.mount(DATA._replace(options=("port=9",)), "127.0.0.1", Offer(3))
    lx.brand.tidy([DATA], lx.brand.observe())
    assert (len(lx.calls()), lock_manager(lx).warning) == (1, True)


def test_lx_gets_its_lock_manager_started_once_and_leaves_no_mount(lx, lx_unmounts, answering):
    mounted(lx)
    table = lx.read("etc/mnttab")
    assert lock_manager(lx).warning
    for _ in range(2):
        lx.brand.tidy([DATA], lx.brand.observe())
    assert [call.split()[0] for call in lx.calls()] == ["mount_nfs", "linux_mount_nfs"]
    assert (lock_manager(lx).warning, lx.read("etc/mnttab")) == (False, table)


def test_lx_does_not_show_its_mount_for_the_lock_manager(lx):
    stage = lx.brand.staging / "1-a"
    lx.write("etc/mnttab", f"{zone.SYSTEM_MOUNTS}192.0.2.1:/data\t{stage}\tnfs\tro,dev=1\t5\n")
    assert lx.brand.observe().nfs == ()


def test_lx_needs_no_lock_manager_for_local_locks(lx):
    lx.brand.mount(DATA, "192.0.2.10", Offer(3, locks=False))
    lx.brand.tidy([DATA], lx.brand.observe())
    assert (len(lx.calls()), lock_manager(lx).warning) == (1, False)


def test_lx_says_what_its_locks_lack(lx, lx_unmounts, answering):
    mounted(lx)
    lx.faults(**{"no rpcbind": True})
    with pytest.raises(GuestinitError, match=r"locks will fail.*statd"):
        lx.brand.tidy([DATA], lx.brand.observe())
    (lx.root / "usr/local/sbin/mount.nfs").unlink()
    lx.brand.tidy([DATA], lx.brand.observe())
    assert "install nfs-common" in lock_manager(lx).fix
