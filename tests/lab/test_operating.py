"""The commands, as somebody would use them whose application has just hung."""

import json
import re

import pytest

from tests.lab.scenario import BOOT_DROP_IN, BRIEF_BOOT

NAMED_SERVER = "files.example.test:/exports/data /mnt/data nfs vers=4.1,_netdev 0 0\n"
NEEDS_DATA = """
[Unit]
Requires=guestinit-wait@data.service
After=guestinit-wait@data.service
[Service]
Type=oneshot
ExecStart=/bin/touch /mnt/data/started
"""


@pytest.mark.slow
def test_from_a_hung_application_to_a_pinned_volume_and_back(lab, scenario):
    lab.configure('[metrics]\nfile = "/tmp/guestinit.prom"\n')
    volume = scenario.add()
    scenario.start()
    assert lab.guestinit("doctor").returncode == 0
    old, new = volume.server.address, volume.server.move()  # and nobody announces it
    lab.wait_for("data", "unreachable")

    status = lab.run("setpriv --reuid 65534 guestinit status", check=False)
    assert (status.returncode, f"{old}: it does not answer" in status.stdout) == (3, True)
    doctor = json.loads(lab.guestinit("doctor", "--json").stdout)
    assert any(old in check["detail"] and check["fix"] for check in doctor["checks"])

    lab.guestinit("pause", "data", check=True)
    lab.guestinit("pin", "data", new, check=True)
    lab.wait_until(lambda: "held back" in lab.wait_for("data", "paused", address=old)["reason"])
    assert re.search(rf"{new} +pin +same", lab.guestinit("explain", "data").stdout)
    lab.guestinit("resume", check=True)
    scenario.arrived(volume)

    scenario.announce(volume, new)
    assert lab.daemon.refresh()["health"] == "ok"
    lab.guestinit("unpin", "data", check=True)
    lab.wait_for("data", origin="guestinit:volumes", address=new)
    assert re.search(r"moved.* to " + new, lab.guestinit("events").stdout)
    assert re.search(r'moves_total\{volume="data"\} 1', lab.read("/tmp/guestinit.prom"))
    entries = map(json.loads, lab.daemon.journal("-u guestinit -o json").splitlines())
    priorities = {tuple(entry["MESSAGE"].split(": ")[:2]): entry["PRIORITY"] for entry in entries}
    assert (priorities["data", "unreachable"], priorities["data", "moved"]) == ("4", "6")
    scenario.verify()


def test_a_host_with_no_triton_imports_its_fstab_and_a_service_waits_for_the_volume(lab):
    export = lab.server().export()
    lab.write("/tmp/fstab", NAMED_SERVER)
    lab.configure('[metadata]\ntransport = "none"\n')
    lab.run("mkdir /etc/guestinit/conf.d")
    lab.run("guestinit import-fstab /tmp/fstab >/etc/guestinit/conf.d/fstab.toml")
    lab.write("/run/systemd/system/app.service", NEEDS_DATA)
    lab.write("/run/systemd/system/guestinit-boot.service", "[Service]\nExecStart=/bin/true\n")
    try:
        lab.run("systemctl daemon-reload; systemctl start --no-block app")
        lab.wait_until(lambda: "files.example.test" in json.dumps(lab.daemon.published()))
        assert lab.run("systemctl show -P SubState guestinit-wait@data").stdout == "start\n"

        lab.dns.set("files.example.test", export.server.address)
        lab.wait_until(lambda: export.listdir() == ["started"])
        assert lab.metadata.requests == []
    finally:
        lab.run("""
            systemctl stop guestinit-wait@data
            rm /run/systemd/system/app.service /run/systemd/system/guestinit-boot.service
            systemctl daemon-reload
        """)


@pytest.mark.slow
def test_a_fault_at_every_start_brings_spaced_restarts_and_leaves_the_mounts(lab, scenario):
    """F29."""
    scenario.add()
    scenario.start()
    lab.configure("stratgy = 1\n")
    began = lab.now()
    lab.run("systemctl kill -s KILL guestinit")

    def starts():
        return lab.daemon.journal("-u guestinit").count("did you mean strategy?")

    lab.wait_until(lambda: starts() >= 2, every=1)
    assert starts() <= (lab.now() - began) / 5
    scenario.verify()


@pytest.mark.reboots
@pytest.mark.slow
def test_an_image_of_a_running_guest_uses_nothing_of_it(lab, scenario):
    """F24, and a boot with no metadata to be had."""
    scenario.add("original")
    scenario.start(writers=False)
    lab.write(BOOT_DROP_IN, BRIEF_BOOT)
    lab.metadata.silent = True
    lab.machine.uuid = "0e3d1b7a-52c4-4f09-8a61-c94b7d20e5f8"

    lab.reboot(hard=True)

    assert (lab.mounts(), lab.status()["volumes"]) == ({}, [])
    assert "original" not in lab.guestinit("events").stdout
    scenario.volumes.clear()
    scenario.add("copy")
    lab.metadata.silent = False
    lab.wait_for("copy", timeout=120)
    assert list(lab.mounts()) == ["/mnt/copy"]


def test_a_script_gets_another_volume_only_with_yes(lab, scenario):
    volume, other = scenario.add(options="vers=3", named=True), lab.server().export()
    volume.export.write("whose", "mine"), other.write("whose", "another's")
    scenario.start(writers=False)
    scenario.announce(volume, other.server.address)

    def refuses(*flags):
        done = lab.guestinit("remount", "data", *flags)
        assert done.returncode == 3 and f"{other.server.address} has not proved" in done.stderr
        assert lab.run("cat /mnt/data/whose").stdout == "mine"

    refuses(), refuses("--force")
    lab.daemon.stop()
    refuses()
    lab.guestinit("remount", "data", "--yes", check=True)
    assert lab.run("cat /mnt/data/whose").stdout == "another's"
