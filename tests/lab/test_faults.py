"""Dead servers, missing tools and troublesome mountpoints."""

import re

import pytest

from tests.lab.scenario import BOOT_DROP_IN, BRIEF_BOOT

MAPPED_WRITER = """
import mmap, os
file = os.open("/mnt/dead/mapped", os.O_RDWR | os.O_CREAT)
os.ftruncate(file, 1 << 24)
memory = mmap.mmap(file, 0)
print("mapped", flush=True)
while True:
    for offset in range(0, 1 << 24, 1 << 16):
        memory[offset] = 1
        memory.flush()
"""
SWAPPING_MOUNT = """#!/bin/sh
case $* in *vers=4*) mv /srv/hers/way /srv/hers/gone; ln -s /srv/precious /srv/hers/way ;; esac
exec /usr/sbin/mount.nfs "$@"
"""
LINGERING_MOUNT = """#!/bin/sh
/usr/sbin/mount.nfs "$@" && touch /tmp/mounted && exec sleep 20
"""
UNSYNCED_WRITER = """
import os, sys, time
os.write(os.open(f"/mnt/{sys.argv[1]}/unwritten", os.O_WRONLY | os.O_CREAT), sys.argv[1].encode())
os.mkdir(f"/tmp/{sys.argv[1]}")
time.sleep(600)
"""


def test_a_dead_server_delays_no_other_volume_and_no_command(lab, scenario):
    """F6."""
    dead, alive = scenario.add("dead", "vers=3"), scenario.add("alive")
    scenario.start(writers=False)
    scenario.write(alive)
    mapper = lab.spawn(["exec", "python3", "-SIc", MAPPED_WRITER])
    lab.wait_until(lambda: mapper.output())

    dead.server.black_hole()
    lab.wait_for("dead", "unreachable")
    scenario.move(alive)
    scenario.arrived(alive)

    states = {volume["name"]: volume["state"] for volume in lab.status()["volumes"]}
    assert states == {"dead": "unreachable", "alive": "mounted"}
    for command in (["plan"], ["refresh"], ["explain", "dead"]):
        assert lab.guestinit(*command, timeout=40).returncode in (0, 3)
    lab.wait_until(lambda: lab.daemon.footprint()["children"] == 0)
    dead.server.restore()
    lab.wait_for("dead")
    assert "dead: recovered" in lab.daemon.log()
    scenario.verify(alive)


def test_a_late_volume_holds_up_nothing_and_its_bare_mountpoint_refuses_writes(lab, scenario):
    """F7 and F13."""
    late, cluttered = scenario.add("late"), scenario.add("cluttered", export=lab.server().export())
    scenario.add("prompt")
    lab.write("/mnt/cluttered/precious", "local")
    late.server.black_hole(), cluttered.server.black_hole()

    assert lab.guestinit("boot", "--timeout", "8", timeout=40).returncode == 3
    assert list(lab.mounts()) == ["/mnt/prompt"]
    for path in ("/mnt/late/stray", "/mnt/cluttered/stray"):
        assert "not permitted" in lab.run(["touch", path], check=False).stderr
    assert lab.guestinit("wait", "late", "--timeout", "1").returncode == 3

    lab.daemon.start()
    late.server.restore(), cluttered.server.restore()
    assert lab.guestinit("wait").returncode == 0
    assert "precious" in lab.wait_for("cluttered")["reason"]

    scenario.remove(cluttered)
    assert lab.daemon.refresh()["health"] == "ok"
    assert lab.read("/mnt/cluttered/precious") == "local"
    lab.run("touch /mnt/cluttered/unsealed")


def test_missing_client_programs_are_named_whatever_the_network_does(lab, scenario):
    """F8."""
    scenario.add().server.black_hole()
    lab.run("mount --bind /dev/null /usr/sbin/mount.nfs")
    result = lab.guestinit("boot", "--timeout", "600", timeout=60)
    assert result.returncode == 3
    assert "mount.nfs is missing: install nfs-common" in " ".join(result.stdout.split())


def test_a_volume_with_another_mount_in_it_is_left_whole(lab, scenario):
    """F12."""
    volume = scenario.add()
    scenario.start(writers=False)
    inner = lab.server().export()
    inner.write("inner", "kept"), volume.export.write("outer", "kept")
    lab.mount(inner.source, "/mnt/data/theirs")

    scenario.remove(volume)
    lab.daemon.refresh()
    assert "/mnt/data/theirs is mounted in it" in lab.wait_for("data", "unmounting")["reason"]
    lab.run("umount /mnt/data/theirs")
    lab.wait_for("data", None)
    assert (inner.read("inner"), volume.export.listdir()) == ("kept", ["outer", "theirs"])


def test_a_file_system_on_top_of_a_dropped_volume_keeps_its_files(lab, scenario):
    volume = scenario.add()
    scenario.start(writers=False)
    lab.run("mount -t tmpfs theirs /mnt/data; echo kept >/mnt/data/file")

    scenario.remove(volume)
    lab.daemon.refresh()
    assert "(tmpfs) is mounted on top" in lab.wait_for("data", "unmounting")["reason"]
    assert lab.guestinit("shutdown").returncode == 3
    assert lab.read("/mnt/data/file") == "kept\n"


@pytest.mark.slow
def test_one_mount_a_path_and_new_options_wait_for_a_clean_unmount(lab, scenario):
    """F14."""
    lab.run("mkdir /srv/real; ln -s /srv/real /mnt/link; ln -s /etc /mnt/trap")
    linked = scenario.add("linked", "vers=4.1", mountpoint="/mnt/link/data")
    spaced = scenario.add("spaced", "vers=3", mountpoint="/mnt/tëam files")
    scenario.start()
    scenario.add("trap", export=linked.export, mountpoint="/mnt/trap")
    table, logged = lab.read("/proc/self/mountinfo"), lab.daemon.log().splitlines()
    for _ in range(100):
        lab.daemon.refresh()
    assert lab.read("/proc/self/mountinfo") == table
    assert len(lab.daemon.log().splitlines()) <= len(logged) + 1  # the one bad entry
    assert sorted(lab.mounts()) == ["/mnt/tëam files", "/srv/real/data"]
    assert "system directory" in lab.wait_for("trap", "invalid")["reason"]

    lab.configure('[[volume]]\nname = "spaced"\noptions = "vers=3,noatime"\n')
    lab.daemon.refresh()
    assert "pending" in lab.wait_for("spaced")["reason"]
    assert "noatime" not in lab.mounts()[spaced.mountpoint]
    scenario.verify(linked, spaced)
    lab.wait_until(lambda: "noatime" in lab.mounts().get(spaced.mountpoint, {}))


def test_a_renamed_parent_does_not_make_a_mount_unused(lab, scenario):
    """F28."""
    volume = scenario.add(mountpoint="/mnt/parent/data", options="vers=3")
    scenario.start()
    lab.run("mv /mnt/parent /mnt/renamed")
    assert lab.daemon.refresh()["health"] == "ok"
    assert sorted(lab.mounts()) == ["/mnt/parent/data", "/mnt/renamed/data"]

    scenario.move(volume)
    scenario.arrived(volume)
    scenario.verify()


def hold_unwritten(lab, volume, as_service=False):
    service = ["systemd-run", "--collect", "-p", "After=remote-fs.target"] if as_service else []
    lab.write("/tmp/holder.py", UNSYNCED_WRITER)
    lab.spawn(["exec", *service, "python3", "-SI", "/tmp/holder.py", volume.name])
    lab.wait_until(lambda: lab.exists(f"/tmp/{volume.name}"))
    assert volume.export.read("unwritten") == ""


def test_shutdown_gives_up_on_data_for_a_dead_server_and_forces_nothing(lab, scenario):
    """F10."""
    dead, busy = scenario.add("dead", "vers=3"), scenario.add("busy")
    scenario.add("idle", export=busy.server.export("/exports/idle"))
    scenario.start(writers=False)
    hold_unwritten(lab, dead), hold_unwritten(lab, busy)
    dead.server.black_hole()
    lab.daemon.stop()

    result = lab.guestinit("shutdown", timeout=60)

    assert (result.returncode, sorted(lab.mounts())) == (3, ["/mnt/busy", "/mnt/dead"])
    assert busy.export.read("unwritten") == "busy"
    assert re.search("dead: left mounted.*data may be unwritten", result.stderr)
    assert lab.run("pgrep -f '[g]uestinit shutdown'", check=False).stdout == ""
    dead.server.restore()
    lab.run("sync -f /mnt/dead")
    assert dead.export.read("unwritten") == "dead"


@pytest.mark.reboots
@pytest.mark.slow
def test_a_reboot_flushes_and_waits_neither_for_a_dead_server_nor_for_dns(lab, scenario):
    """F9 and F10. The boot also comes before any lock service."""
    healthy, dead = scenario.add("healthy", "vers=3"), scenario.add("dead", "vers=3", named=True)
    lab.write(BOOT_DROP_IN, BRIEF_BOOT)
    lab.daemon.start(boot=True)
    lab.wait_for("healthy"), lab.wait_for("dead")
    hold_unwritten(lab, healthy, as_service=True)
    dead.server.black_hole()
    lab.dns.stop()
    lab.run("rm /var/lib/guestinit/*")

    lab.reboot(timeout=150)

    assert healthy.export.read("unwritten") == "healthy"
    assert lab.run("systemctl is-active multi-user.target").stdout == "active\n"
    lab.wait_for("healthy"), lab.wait_for("dead", "waiting")
    lab.dns.start()
    lab.wait_for("dead")


def test_a_symlink_that_a_user_swaps_in_as_the_mount_begins_leads_it_nowhere(lab, scenario):
    honest = scenario.add("honest", "vers=3,nosuid", mountpoint="/srv/hers/honest")
    scenario.add("raced", mountpoint="/srv/hers/way/data")
    lab.run("install -d -o 1000 /srv/hers /srv/hers/way; mkdir -p /srv/precious/data")
    lab.write("/usr/local/sbin/mount.nfs", SWAPPING_MOUNT, 0o755)
    lab.daemon.start()

    lab.wait_for("honest", ready=True)
    assert "could have made" in lab.wait_for("raced", "invalid")["reason"]
    lab.wait_until(lambda: list(lab.mounts()) == [honest.mountpoint], lab.mounts)
    assert "nosuid" in lab.mounts()[honest.mountpoint]
    scenario.write(honest)
    scenario.move(honest)
    scenario.arrived(honest)
    scenario.verify(honest)


def test_deleting_its_folders_after_a_kill_during_a_mount_spares_the_volume(lab, scenario):
    volume = scenario.add(options="vers=3", mountpoint="/srv/hers/data")
    volume.export.write("precious", "hers")
    lab.run("install -d -o 1000 /srv/hers")
    lab.write("/usr/local/sbin/mount.nfs", LINGERING_MOUNT, 0o755)
    lab.daemon.start()
    lab.wait_until(lambda: lab.exists("/tmp/mounted"))
    lab.daemon.kill()
    assert lab.mounts() == {}

    lab.run(
        "rm -r /run/guestinit /run/guestinit-staging /var/lib/guestinit /usr/local/sbin/mount.nfs",
        check=False,
    )
    assert volume.export.listdir() == ["precious"]
    lab.daemon.start()
    lab.wait_until(lambda: list(lab.mounts()) == [volume.mountpoint], lab.mounts)
