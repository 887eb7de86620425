"""Mounts whose handles have died are replaced in place, in running containers too."""

import uuid

import pytest

from guestinit.plan.health import DEAD_AFTER
from tests.lab.containers import Docker, Podman

HEALTH = "/opt/lab/guestinit/plan/health.py"
BRIEFLY = 15  # seconds, in place of DEAD_AFTER
FOLLOW = "[follow]\nenabled = true\n"
REMOUNT = 'on_stale = "remount"\n'
UNITS = "autofs mnt-systemd.automount"
OF_THE_SERVER = ("addr", "mountaddr", "mountport", "mountproto", "mountvers")


def shorten_the_wait(lab):
    source = lab.read(HEALTH)
    assert "DEAD_AFTER = LEASE" in source
    lab.write(HEALTH, source.replace("DEAD_AFTER = LEASE", f"DEAD_AFTER = {BRIEFLY}"))


def filled(export):
    export.server.run(f"cd {export.path}; mkdir sub; echo kept >sub/file; echo held >held")
    return export


def views(lab, pid=1):
    """Each NFS mount of a namespace, in order, as (mountpoint, source, options) and its device."""
    found = []
    for row in lab.read(f"/proc/{pid}/mountinfo").splitlines():
        (_, _, device, _, path, flags, *_), (kind, source, options) = map(
            str.split, row.split(" - ")
        )
        kept = {each for each in options.split(",") if each.split("=")[0] not in OF_THE_SERVER}
        if kind in ("nfs", "nfs4"):
            found.append(((path, source, flags, kept - {"nosharecache"}), device))
    return sorted(found, key=lambda view: view[0][0])


def assert_replaced(before, after):
    assert [view for view, _ in after] == [view for view, _ in before]
    assert all(old[1] != new[1] for old, new in zip(before, after)), (before, after)


def healed(lab, name, timeout=90):
    def has_happened():
        return any((e["subject"], e["kind"]) == (name, "remounted") for e in lab.events())

    lab.wait_until(has_happened, f"{name} to be remounted", timeout)
    lab.wait_for(name, ready=True)


def assert_nothing_is_left(lab):
    assert lab.mounts() == {}
    volumes = "/proc/fs/nfsfs/volumes"
    lab.wait_until(lambda: len(lab.read(volumes).splitlines()) == 1, lambda: lab.read(volumes))
    assert lab.listdir("/run/guestinit-staging") == []


@pytest.mark.timeout(600)
@pytest.mark.parametrize("engine", [Podman, pytest.param(Docker, marks=pytest.mark.slow)])
def test_a_running_container_works_again_on_its_next_open(lab, engine):
    """`three` is a stock mount, `four` the engine's own volume, and `triton` one of ours."""
    shorten_the_wait(lab)
    server, storage_vm = lab.server(), lab.server("ganesha")
    three, four = (filled(server.export(f"/exports/{name}")) for name in ("three", "four"))
    triton = filled(storage_vm.export(f"/zones/{uuid.uuid4()}/data"))
    lab.dns.set("three.example.test", server.address)
    lab.mount(three.at("three.example.test"), "/mnt/three", "vers=3,nosuid,noatime,timeo=300")
    lab.publish({"name": "triton", "nfsvolume": triton.source, "mountpoint": "/mnt/triton"})
    lab.configure(FOLLOW)
    lab.daemon.start()
    lab.wait_for("triton", ready=True)

    with engine(lab) as run:
        device = four.at("" if engine is Docker else server.address)
        run.volume("four", device, f"addr={server.address},vers=4.2")
        binds = "-v /mnt/three:/three -v /mnt/three/sub:/sub:ro -v /mnt/triton/sub/file:/file"
        binds += " -v /mnt/triton:/triton -v four:/four"
        pid = run.run(binds, "sh -c 'exec sleep 100000 3>>/three/held 4>>/triton/held'")
        inside = f"nsenter -t {pid} -m -p -r -w /bin/sh -ec"
        lab.wait_until(lambda: lab.read(f"/proc/{pid}/comm") == "sleep\n")
        lab.daemon.refresh()
        before = {each: views(lab, each) for each in (1, pid)}
        assert {lab.mounts()[f"/mnt/{name}"]["vers"] for name in ("three", "triton")} == {
            "3",
            "4.2",
        }

        began = lab.now()
        server.migrate()
        triton.number += 10_000  # as on Triton, version 4's fsid stays
        storage_vm.restart()
        healed(lab, "triton")
        assert lab.now() - began > BRIEFLY
        # Only a path that names its volume is taken on trust.
        assert lab.wait_for("mnt-three", "stale")["cause"] == "another-volume"
        assert before[pid][-2] in views(lab, pid)

        lab.configure(REMOUNT + FOLLOW)
        lab.daemon.refresh()
        healed(lab, "mnt-three")
        lab.wait_until(lambda: before[pid][1] not in views(lab, pid), "the engine's volume", 90)
        lab.wait_until(lambda: lab.daemon.refresh()["health"] == "ok", lab.daemon.published)
        for each, old in before.items():
            assert_replaced(old, views(lab, each))
        script = "cat /sub/file /file; for v in three four triton; do echo $v >/$v/new; done"
        assert lab.run(f"{inside} '{script}'", timeout=120).stdout == "kept\nkept\n"
        assert [each.read("new") for each in (three, four, triton)] == [
            "three\n",
            "four\n",
            "triton\n",
        ]
        assert "Read-only" in lab.run(f"{inside} 'echo >/sub/new'", check=False).stderr

        # The dead files are still open, and do not hold the living back.
        lab.dns.set("three.example.test", address := server.move())
        lab.wait_for("mnt-three", address=address)
        lab.run(f"{inside} 'echo moved >/three/new'")
        assert three.read("new") == "moved\n"

        (container,) = run("ps -q").split()
        run(f"kill {container}"), run(f"rm -f {container}")
        lab.run("umount -i /mnt/three")
        lab.publish()
        lab.daemon.refresh()
        lab.wait_for("triton", None)
        assert lab.listdir("/mnt/three") == lab.listdir(run.mountpoint("four")) == []
        assert_nothing_is_left(lab)


@pytest.fixture
def automounters(lab):
    yield
    lab.call("kill_started")
    lab.run(f"systemctl stop {UNITS}", check=False)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_automounters_keep_their_mounts_and_a_daemon_may_come_late(lab, automounters):
    server, kinds = lab.server(), ("systemd", "auto", "hidden")
    exports = {kind: filled(server.export(f"/exports/{kind}")) for kind in kinds}
    lab.dns.set("files.example.test", server.address)
    source = {kind: export.at("files.example.test") for kind, export in exports.items()}
    options = "vers=4.2,noauto,x-systemd.automount"
    lab.write("/etc/fstab", f"{source['systemd']} /mnt/systemd nfs {options}\n")
    lab.write("/etc/auto.master", "/mnt/auto /etc/auto.lab\n")
    lab.write("/etc/auto.lab", f"data -vers=3 {source['auto']}\n")
    lab.run(f"systemctl daemon-reload; systemctl start {UNITS}; ls /mnt/systemd /mnt/auto/data")
    # As systemd confines a service: its mounts follow the host's, and are read-only.
    service = lab.spawn(f"""
        exec unshare --mount --propagation slave sh -ec '
            mount -o remount,bind,ro /mnt/auto/data
            mount --mkdir -t nfs -o vers=4.1 {source["hidden"]} /srv/hidden
            echo up; exec sleep infinity'
    """)
    lab.wait_until(lambda: service.output() == "up\n", service.output)
    before = {pid: views(lab, pid) for pid in (1, service.pid)}

    server.migrate()
    lab.configure(REMOUNT + FOLLOW)
    lab.daemon.start()

    lab.wait_until(
        lambda: sum(e["kind"] == "remounted" for e in lab.events()) == 3, lab.events, 120
    )
    lab.wait_until(lambda: lab.daemon.refresh()["health"] == "ok", lab.daemon.published)
    for pid, old in before.items():
        assert_replaced(old, views(lab, pid))
    files = "/mnt/systemd/held /mnt/auto/data/held /srv/hidden/held"
    assert lab.run(f"nsenter -m -t {service.pid} cat {files}").stdout == "held\n" * 3
    lab.run("systemctl is-active mnt-systemd.mount")

    service.kill()
    lab.run("systemctl stop mnt-systemd.mount autofs")
    assert_nothing_is_left(lab)
    assert lab.read("/mnt/systemd/held") == "held\n"


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_replica_at_another_address_frees_hung_writers_after_the_whole_wait(lab):
    versions = {"three": "vers=3", "four": "vers=4.2"}
    old, replica = lab.server(), lab.server()
    lab.dns.set("files.example.test", old.address)
    for name, options in versions.items():
        lab.mount(old.export(f"/exports/{name}").at("files.example.test"), f"/mnt/{name}", options)
    copies = {name: replica.export(f"/exports/{name}") for name in versions}
    lab.configure(REMOUNT + FOLLOW)
    lab.daemon.start()
    script = "while :; do dd if=/dev/zero of=/mnt/{}/log count=1 conv=fsync || true; sleep 1; done"
    for name in versions:
        lab.wait_for(f"mnt-{name}", ready=True)
        lab.spawn(script.format(name))
        lab.spawn(f"exec sleep 600 3>>/mnt/{name}/held")
    lab.wait_until(lambda: all({"held", "log"} <= {*e.listdir()} for e in old.exports))

    began = lab.now()
    old.black_hole()
    lab.dns.set("files.example.test", replica.address)

    for name, copy in copies.items():
        healed(lab, f"mnt-{name}", DEAD_AFTER + 120)
        assert lab.now() - began > DEAD_AFTER
        lab.wait_until(lambda copy=copy: "log" in copy.listdir(), f"the writer on {name}")
        assert lab.mounts()[f"/mnt/{name}"]["addr"] == replica.address
