"""The main job, on a server that behaves as a Triton storage VM does.

Its version 3 fsid is new after every reboot, a change of address is a reboot, and a migration
keeps the address and changes the handles.
"""

import json
import os
import re
import subprocess
import uuid
from pathlib import Path

import pytest

from tests.lab.servers import GRACE
from tests.lab.zone import entry

GUIDE = Path(__file__).parents[2] / "docs/getting-started.md"
OWNER = "7b1f0c52-0000-4a68-b1c4-5e2a9d80f6a3"
DOMAIN = f"inst.{OWNER}.fabric.example.test"
# What a tenant can see: CloudAPI leaves out a volume's VM.
TRITON = """#!/bin/sh
case "$*" in
"volume get data") cat volume.json ;;
"network get 6b1f0a8c-0000-4c1b-9d3e-7d0c5f4e2e47") cat network.json ;;
"instance metadata set myguest guestinit:volumes="*) printf %s "${5#*=}" >metadata ;;
*) exit 2 ;;
esac
"""


class StorageVm:
    def __init__(self, lab):
        self.lab, self.uuid = lab, uuid.uuid4()
        self.server = lab.server("ganesha")
        self.export = self.server.export(f"/zones/{self.uuid}/data")
        self.announce()

    def announce(self):
        self.lab.dns.set(f"{self.uuid}.{DOMAIN}", self.server.address)

    def reboot(self, move=False):
        self.server.restart(move, new_fsid=True)
        self.announce()

    def takes_a_write(self, mountpoint, name):
        self.lab.run(f"echo {name} >{mountpoint}/{name}", timeout=GRACE + 60)
        assert self.export.read(name) == f"{name}\n"


def follow_the_guide(vm, folder):
    """Runs the manual's own commands, and returns the value that they set."""
    network = "6b1f0a8c-0000-4c1b-9d3e-7d0c5f4e2e47"
    volume = {"name": "data", "filesystem_path": vm.export.source, "networks": [network]}
    suffixes = [DOMAIN.replace("inst", "svc"), DOMAIN]
    (folder / "volume.json").write_text(json.dumps(volume, indent=4))
    (folder / "network.json").write_text(json.dumps({"id": network, "suffixes": suffixes}))
    (folder / "triton").write_text(TRITON)
    (folder / "triton").chmod(0o755)
    recipe = re.search(r"```sh\n(volume=.*?)```", GUIDE.read_text(), re.DOTALL)[1]
    path = {"PATH": f"{folder}:{os.environ['PATH']}"}
    subprocess.run(["sh", "-eu", "-c", recipe], cwd=folder, env=path, check=True)
    return (folder / "metadata").read_text()


def migrates_under_an_open_file(lab, vm, name):
    holder = lab.spawn(f"exec sleep 600 3</mnt/{name}/records")
    lab.wait_until(lambda: lab.read(f"/proc/{holder.pid}/comm") == "sleep\n")
    before = len(lab.events())
    vm.server.migrate()
    lab.wait_until(lambda: f"sleep ({holder.pid})" in lab.wait_for(name, "stale")["reason"])
    assert "remounted" not in [event["kind"] for event in lab.events()[before:]]
    assert lab.daemon.published()["health"] == "degraded"

    holder.kill()
    lab.wait_for(name, ready=True)
    (event,) = (event for event in lab.events()[before:] if event["kind"] == "remounted")
    assert "new file handles" in event["why"]
    vm.takes_a_write(f"/mnt/{name}", "migrated")


@pytest.mark.reboots
@pytest.mark.timeout(600)
def test_a_kvm_guest(lab, tmp_path):
    vms = {"data": StorageVm(lab), "three": StorageVm(lab)}
    lab.metadata.values["guestinit:volumes"] = follow_the_guide(vms["data"], tmp_path)
    # This one has only its first address, and CNS to take over from it.
    lab.publish({**entry("three", vms["three"].export), "options": "vers=3"}, key="sdc:volumes")
    lab.configure(f'[dns]\ncns_zone = "{DOMAIN}"\n')
    lab.reboot()
    assert {path: o["vers"] for path, o in lab.mounts().items()} == {
        "/mnt/data": "4.2",
        "/mnt/three": "3",
    }
    assert "warn" not in lab.guestinit("doctor", check=True).stdout
    writers = {name: lab.writer(f"/mnt/{name}") for name in vms}

    for move in (False, True):
        for vm in vms.values():
            vm.reboot(move)
        for name, vm in vms.items():
            lab.wait_for(name, address=vm.server.address)
            writers[name].wait_for_progress(timeout=GRACE + 60)
            lab.wait_until(lambda vm=vm: vm.export.locks("records"), f"{name}'s lock")
            vm.takes_a_write(f"/mnt/{name}", f"moved-{move}")
    assert not re.search("stale|blocked|remounted", lab.daemon.log())
    for name, vm in vms.items():
        writers[name].verify(vm.export)

    for name, vm in vms.items():
        migrates_under_an_open_file(lab, vm, name)

    # Unseen this time, and with nothing but Triton's frozen list to go by.
    lab.daemon.stop()
    lab.publish({**entry("three", vms["three"].export), "options": "vers=3"}, key="sdc:volumes")
    lab.dns.remove(f"{vms['three'].uuid}.{DOMAIN}")
    for vm in vms.values():
        vm.server.migrate()
    lab.reboot()
    assert sorted(lab.mounts()) == ["/mnt/data", "/mnt/three"]
    for name, vm in vms.items():
        vm.takes_a_write(f"/mnt/{name}", "rebooted")
    mounted = [event for event in lab.events() if event["kind"] == "mounted"]
    assert ["new file handles" in event["why"] for event in mounted[-2:]] == [True, True]


@pytest.mark.reboots
@pytest.mark.timeout(600)
@pytest.mark.parametrize("brand", ["lx", "smartos"])
@pytest.mark.slow
def test_a_zone(lab, zone, brand):
    vm = StorageVm(lab)
    zone.set("sdc:dns_domain", DOMAIN.replace("fabric", "public"))
    zone.publish(entry("data", vm.export), key="sdc:volumes")
    zone.reboot()
    assert lab.mounts()["/mnt/data"]["vers"] == {"lx": "3", "smartos": "4.0"}[brand]
    vm.takes_a_write("/mnt/data", "booted")

    # The zone's first network is in another CNS zone than the volume's.
    for command in (["doctor"], ["explain", "data"]):
        assert "set cns_zone" in lab.guestinit(*command, check=True).stdout
    lab.configure(f'[dns]\ncns_zone = "{DOMAIN}"\n', "conf.d/cns.toml")
    assert "warn" not in lab.guestinit("doctor", check=True).stdout
    lab.daemon.refresh()

    writer = lab.writer("/mnt/data")
    vm.reboot()
    writer.wait_for_progress(timeout=GRACE + 60)
    assert lab.daemon.refresh()["health"] == "ok"
    writer.verify(vm.export)

    vm.reboot(move=True)
    lab.wait_for("data", address=vm.server.address, ready=True)
    vm.takes_a_write("/mnt/data", "moved")
    assert not re.search("stale|blocked", lab.daemon.log())

    migrates_under_an_open_file(lab, vm, "data")

    # Without CNS, and with the address that an operator has corrected: LX could not boot otherwise.
    zone.publish(entry("data", vm.export), key="sdc:volumes")
    lab.dns.remove(f"{vm.uuid}.{DOMAIN}")
    for while_down in (lambda: vm.server.restart(new_fsid=True), vm.server.migrate):
        zone.reboot(while_down)
        assert lab.mounts()["/mnt/data"]["addr"] == vm.server.address
        assert lab.wait_for("data", ready=True)
        vm.takes_a_write("/mnt/data", "rebooted")
        lab.run("rm /mnt/data/rebooted")


@pytest.mark.slow
def test_on_stale_remounts_any_export_through_its_hooks_and_only_if_it_is_set(lab, scenario):
    reported, hooked = (scenario.add(name, "vers=3", named=True) for name in ("reported", "hooked"))
    hooked.export.write("file", "kept")
    scenario.start(writers=False)
    holder = lab.spawn("exec sleep 600 3</mnt/hooked/file")
    lab.wait_until(lambda: lab.read(f"/proc/{holder.pid}/comm") == "sleep\n")
    stop = f"kill {holder.pid}; while [ -e /proc/{holder.pid} ]; do sleep 0.1; done"
    lab.configure(f"""
        [[volume]]
        name = "hooked"
        on_stale = "remount"
        stop = ["sh", "-c", "{stop}"]
        start = "cp /mnt/hooked/file /tmp/started"
    """)
    lab.daemon.refresh()

    reported.server.migrate(), hooked.server.migrate()
    assert lab.wait_until(lambda: lab.read("/tmp/started")) == "kept"
    assert "`guestinit remount reported`" in lab.wait_for("reported", "stale")["next"]

    lab.configure('on_stale = "remount"', "conf.d/all.toml")
    lab.daemon.refresh()
    lab.wait_for("reported", ready=True)
    lab.run("echo again >/mnt/reported/file")
    assert reported.export.read("file") == "again\n"
