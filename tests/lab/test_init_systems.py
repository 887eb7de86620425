"""Real boots and shutdowns under the init systems other than systemd."""

import pytest

# sendsigs would end the lab's NFS servers, which are processes in this guest.
SPARE_THE_SERVERS = """
for process in /proc/[0-9]*; do
    [ $process/ns/net -ef /proc/1/ns/net ] || echo ${process#/proc/} >>/run/sendsigs.omit
done
"""


@pytest.mark.parametrize(("init", "service"), [("sysvinit", "service"), ("openrc", "rc-service")])
@pytest.mark.reboots
@pytest.mark.slow
def test_volumes_are_mounted_followed_and_unmounted_in_order(lab, init, service):
    export = lab.server().export()

    def publish():
        lab.publish({"name": "data", "nfsvolume": export.source, "mountpoint": "/mnt/data"})

    def notes():
        return (lab.read("/var/log/order") or "").splitlines()

    def daemon():
        return lab.run("pgrep -f '^/usr/bin/python3 .*guestinit run$'", check=False).stdout.split()

    publish()
    lab.spoiled = True
    lab.run(["sh", "-e", "/opt/lab/tests/lab/inside/change-init.sh", init], timeout=120)
    lab.reboot(hard=True)
    lab.wait_until(lambda: len(notes()) == 2, notes, timeout=180)
    assert notes()[0] == "networking starts: 0 mounted, daemon down"
    assert notes()[1].startswith("app starts: 1 mounted")

    # A daemon that dies comes back, and follows the volume.
    writer = lab.writer("/mnt/data")
    (first,) = lab.wait_until(daemon, "the daemon")
    lab.run(["kill", "-KILL", first])
    address = export.server.move()
    publish()
    lab.wait_for("data", address=address)
    writer.wait_for_progress()
    writer.verify(export)

    # A reload keeps the daemon, a restart replaces it, and nothing by hand unmounts.
    (second,) = daemon()
    lab.run([service, "guestinit", "reload"])
    assert daemon() == [second]
    lab.run(f"{service} guestinit restart; {service} guestinit-boot stop", lasting=True)
    assert "/mnt/data" in lab.mounts()
    if init == "openrc":  # which stops only what it has started
        lab.run("rc-service guestinit-boot start")
    assert len(lab.wait_until(daemon, "the daemon")) == 1
    assert daemon() != [second]

    lab.run(f"{SPARE_THE_SERVERS}\ninit 0")
    lab.wait_until(lambda: lab.exists("/run/lab/halted"), notes, timeout=120)
    assert notes()[2:] == [
        "app stops: 1 mounted, daemon up",
        "guestinit shutdown: 1 mounted, daemon down",
        "guestinit exits with 0: 0 mounted, daemon down",
        "networking stops: 0 mounted, daemon down",
        "halt stops: 0 mounted, daemon down",
    ]
    assert export.read("app") == "goodbye\n"
