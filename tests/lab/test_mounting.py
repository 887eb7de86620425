"""Volumes come and go, at boot and afterwards."""

import json

import pytest

from tests.lab.scenario import PROTOCOLS

NEEDS_THE_VOLUME = """
[Unit]
After=remote-fs.target
Wants=remote-fs.target
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/bin/cp /mnt/data/greeting /run/greeting
[Install]
WantedBy=multi-user.target
"""


def platform_entry(name, export, mode="rw"):
    fields = {"name": name, "nfsvolume": export.source, "mountpoint": f"/mnt/{name}"}
    return {**fields, "mode": mode, "type": "tritonnfs"}


@pytest.mark.reboots
def test_a_boot_mounts_from_serial_metadata_before_the_services_that_need_it(lab, scenario):
    volume = scenario.add()
    volume.export.write("greeting", "hello")
    lab.write("/etc/systemd/system/needy.service", NEEDS_THE_VOLUME)
    lab.run("systemctl enable needy")
    try:
        lab.reboot()

        assert lab.read("/run/greeting") == "hello"
        assert lab.run("systemctl is-active guestinit guestinit-boot").stdout == "active\nactive\n"
        assert "ordering cycle" not in lab.daemon.journal()
        assert "data: mounted" in lab.daemon.journal("-u guestinit-boot")
        scenario.write()
        scenario.move(volume)
        scenario.arrived(volume)
        scenario.verify()
    finally:
        lab.run("systemctl disable --now needy; rm /etc/systemd/system/needy.service")


def test_every_version_and_mode_mounts_and_a_second_pass_changes_nothing(lab, scenario):
    server = lab.server()
    for version in ("3", "4.0", "4.1", "4.2"):
        scenario.add(f"v{version}", f"vers={version}", server.export(f"/exports/{version}"))
    scenario.add("readonly", export=server.export("/exports/ro"), mode="ro")

    planned = json.loads(lab.guestinit("plan", "--json", check=True).stdout)
    assert [action["action"] for action in planned["actions"]] == ["mount"] * 5
    assert lab.mounts() == {}

    lab.guestinit("boot", check=True)
    mounts = lab.mounts()
    versions = [mounts[volume.mountpoint]["vers"] for volume in scenario.volumes]
    assert versions == ["3", "4.0", "4.1", "4.2", "4.2"]
    lab.run("for version in 3 4.0 4.1 4.2; do echo $version >/mnt/v$version/file; done")
    assert [volume.export.read("file") for volume in scenario.volumes[:2]] == ["3\n", "4.0\n"]
    assert "Read-only" in lab.run("touch /mnt/readonly/file", check=False).stderr

    table = lab.read("/proc/self/mountinfo")
    second = lab.guestinit("refresh", "--json", check=True)
    assert (json.loads(second.stdout)["health"], second.stderr) == ("ok", "")
    assert json.loads(lab.guestinit("plan", "--json", check=True).stdout)["actions"] == []
    assert lab.read("/proc/self/mountinfo") == table


def test_platform_volumes_mount_and_move_on_both_storage_servers_with_no_options(lab):
    old = lab.server("triton1").export("/exports/data")
    new = lab.server().export("/zones/a27c64e1-0d93-4c5f-b8a6-3e9f1720d4cb/data")
    lab.publish(platform_entry("old", old), platform_entry("new", new), key="sdc:volumes")
    lab.daemon.start()
    lab.wait_for("old", origin="sdc:volumes")
    lab.wait_for("new", origin="sdc:volumes")
    mounts = lab.mounts()
    assert (mounts["/mnt/old"]["vers"], "nolock" in mounts["/mnt/old"]) == ("3", True)
    assert "nolock" not in mounts["/mnt/new"]
    writers = {"old": lab.writer("/mnt/old"), "new": lab.writer("/mnt/new")}

    old.server.move(), new.server.move()
    lab.publish({"name": "old", "nfsvolume": old.source}, {"name": "new", "nfsvolume": new.source})

    for name, export in (("old", old), ("new", new)):
        lab.wait_for(name, address=export.server.address, origin="guestinit:volumes")
        writers[name].wait_for_progress()
        writers[name].verify(export)


def test_a_volume_that_is_dropped_is_unmounted_once_it_is_free(lab, scenario):
    """F11 and F12."""
    idle, busy = scenario.add("idle", PROTOCOLS["v3"]), scenario.add("busy")
    idle.export.write("kept", "data")
    scenario.start(writers=False)
    scenario.write(busy)
    scenario.move(idle)
    lab.daemon.refresh()
    scenario.arrived(idle)

    scenario.remove(idle), scenario.remove(busy)
    assert lab.guestinit("refresh").returncode == 3
    lab.wait_for("idle", None)
    assert f"python3 ({busy.writer.pid})" in lab.wait_for("busy", "unmounting")["reason"]
    busy.writer.wait_for_progress()

    scenario.verify(busy)
    lab.wait_for("busy", None)
    assert lab.mounts() == {}
    lab.wait_until(lambda: not {"idle", "busy"} & set(lab.listdir("/mnt")))
    assert idle.export.read("kept") == "data"
