"""Mounts that are dead, detached or in another network namespace, beside ones that are well."""

import pytest

from tests.lab.network import Namespace, ip

NAME = "files.example.test"
FOLLOW = "[follow]\nenabled = true\n"
VERSIONS = ("3", "4.0", "4.2")


def volumes(lab):
    return {volume["name"]: volume for volume in lab.daemon.published()["volumes"]}


def wait_for_all(lab, names, **fields):
    for name in names:
        lab.wait_for(name, **fields)


def test_dead_mounts_hold_up_no_live_one_and_a_detached_one_follows(lab):
    """On each version: a deleted folder of the live export, and one of another export."""
    server = lab.server()
    data, other, lazy = (server.export(f"/exports/{name}") for name in ("data", "other", "lazy"))
    server.run("cd /exports; mkdir data/a data/live other/b")
    lab.dns.set(NAME, server.address)
    places = {"a": "data/a", "b": "other/b", "live": "data/live", "lazy": "lazy"}
    for version in VERSIONS:
        for name, path in places.items():
            lab.mount(f"{NAME}:/exports/{path}", f"/mnt/{name}{version}", f"vers={version}")
        if version == "3":  # for two minutes the server would honour a folder that mountd gave out
            server.stop()
            server.start(grace=False)
    lab.configure(FOLLOW)
    lab.daemon.start()
    writers = {
        (name, v): lab.writer(f"/mnt/{name}{v}", name=v, pause=0.5, lock=v == "4.2")
        for name in ("live", "lazy")
        for v in VERSIONS
    }
    living = [f"mnt-{name}{version}" for name, version in writers]
    dead = [f"mnt-{name}{version}" for name in "ab" for version in VERSIONS]
    wait_for_all(lab, living, ready=True)

    lab.run("umount -l -i /mnt/lazy*")
    lab.wait_until(lambda: str(volumes(lab)).count("'/proc/detached/") == 3, lab.status)
    for _ in range(2):
        server.remove_address()
        server.run("cd /exports; rm -rf data/a other/b")  # unseen, the first time
        lab.dns.set(NAME, server.add_address())
        wait_for_all(lab, living, address=server.address)
        for writer in writers.values():
            writer.wait_for_progress()
        wait_for_all(lab, dead, state="stale", address=server.address, timeout=30)

    assert not lazy.rival_can_lock("4.2")
    lab.run("umount -i -c /mnt/a* /mnt/b*")
    for writer in writers.values():
        writer.ask_to_stop()
    for (name, _), writer in writers.items():
        writer.name = f"live/{writer.name}" if name == "live" else writer.name
        writer.verify(data if name == "live" else lazy)
    lab.wait_until(lambda: volumes(lab).keys() == {*living[:3]}, lab.status)
    assert lab.status()["health"] == "ok" and not other.listdir()


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3", "4.2"])
def test_a_volume_that_is_detached_in_an_outage_follows_and_is_mounted_again(
    lab, scenario, version
):
    """With `follow` off, and the daemon stopped at the time. On version 3 the kernel's times alone
    tell of the snapshot."""
    volume = scenario.add(options=f"vers={version}", named=True)
    scenario.start(writers=False)
    writer = lab.writer(volume.mountpoint, pause=0.2, lock=False)
    if version == "3":
        lab.daemon.stop()
    copy = lab.server().serve(volume.export.snapshot())
    copied_at = len(writer.syncs())
    lab.wait_until(lambda: len(writer.syncs()) > copied_at + 25)
    lab.daemon.stop()
    volume.server.remove_address()
    lab.run(["umount", "-l", "-i", "-c", volume.mountpoint])

    scenario.announce(volume, copy.server.address)
    lab.daemon.start()
    for name in ("mnt-data", "data"):
        lab.wait_for(name, "blocked", cause="older-copy")

    scenario.move(volume)
    writer.wait_for_progress()
    lab.wait_for("data", address=volume.server.address, ready=True)
    writer.verify(volume.export)
    lab.wait_until(lambda: volumes(lab).keys() == {"data"}, lab.status)


@pytest.fixture
def container(lab):
    """Network and mount namespaces, on the servers' network."""
    container = Namespace(lab)
    lab.network.plug(container.pid, "eth0")
    container.run(ip("link set lo up", "link set eth0 up", "address add 192.0.2.9/24 dev eth0"))
    yield container
    lab.call("kill_started")
    lab.run(f"nsenter -t {container.pid} -m umount -a -l -i -c -t nfs,nfs4", check=False)
    container.holder.kill()


def test_another_network_namespaces_mounts_are_unprotected_and_left_alone(lab, container):
    """Our mount table shows one of them, as it does those of a storage plugin's pod."""
    export = lab.server().export()
    lab.dns.set(NAME, first := export.server.address)
    container.run(f"mount --mkdir -t nfs -o vers=4.2 {export.source} /srv/inside")
    theirs = f"-t nfs -o vers=3,nolock {export.at(NAME)} /mnt/theirs"
    lab.run(f"nsenter -t {container.pid} -n mount --mkdir {theirs}")
    lab.mount(export.at(NAME), "/mnt/ours", "vers=4.2")
    lab.configure(FOLLOW)
    lab.daemon.start()
    lab.wait_for("mnt-ours", ready=True, unprotected=None)
    foreign = volumes(lab).keys() - {"mnt-ours"}
    assert sorted(name.rpartition("-")[2] for name in foreign) == ["inside", "theirs"]

    lab.dns.set(NAME, second := export.server.add_address())
    lab.daemon.refresh()
    lab.wait_for("mnt-ours", address=second)
    reason = "it was made in another network namespace"
    wait_for_all(lab, foreign, address=first, unprotected=reason, redirected_from=None)
    assert lab.wait_for("mnt-theirs", cause="unprotected")["pending"]["address"] == second
    lab.run("umount -i /mnt/theirs")
    container.run("umount -i /srv/inside")
