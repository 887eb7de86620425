"""A volume's address changes under a process that is writing to it."""

import time
from collections import Counter
from itertools import cycle

import pytest

from tests.lab.scenario import PROTOCOLS

TO_AND_FRO = """
import pathlib, sys, time
from guestinit.linux.repoint import sunrpc
switches, (here, there) = pathlib.Path("/", sunrpc.SWITCHES), sys.argv[1:]
for _ in range(15):
    targets = {name: there for name, at in sunrpc.transports(switches).items() if at == here}
    sunrpc.repoint(switches, targets, [(here, 2049)])
    here, there = there, here
    time.sleep(0.5)
"""


def transports(lab):
    """Where the guest's own RPC transports point: NFS and lock manager alike."""
    listing = lab.run("cat /sys/kernel/sunrpc/xprt-switches/*/xprt-*-tcp/dstaddr").stdout
    return [line for line in listing.replace("\0", "").split() if not line.startswith("127.")]


@pytest.fixture
def volumes(scenario):
    """Each protocol twice: by address in the metadata, then by name."""
    by_metadata = scenario.add_each_protocol()
    by_dns = [scenario.add(f"{name}-dns", opts, named=True) for name, opts in PROTOCOLS.items()]
    return by_metadata + by_dns


def test_writers_carry_on_through_a_planned_move_and_unplanned_ones(lab, scenario, volumes):
    lab.configure('strategy = "repoint"')
    scenario.start()

    for volume, subnet in zip(volumes, cycle(["main", "other"])):
        scenario.announce(volume, volume.server.add_address(subnet=subnet))
    lab.daemon.refresh()
    for volume in volumes:
        scenario.arrived(volume)
    assert "does not answer" not in lab.daemon.log()
    for volume in volumes:
        volume.server.set_addresses([volume.server.address])
    for volume in volumes:
        volume.writer.wait_for_progress()

    for subnets in (["main", "other"], ["other", "main"]):  # each within its subnet, then across
        for volume, subnet in zip(volumes, cycle(subnets)):
            scenario.move(volume, subnet=subnet)
        for volume in volumes:
            scenario.arrived(volume)
            assert not volume.export.rival_can_lock(volume.writer.name)

    counts = Counter(transports(lab))
    assert counts == {v.server.address: count for v, count in zip(volumes, [2, 5, 1] * 2)}
    scenario.verify()


@pytest.mark.core
@pytest.mark.slow
def test_every_version_follows_a_planned_move_and_two_unplanned_ones(lab, scenario):
    for version in ("3", "4.0", "4.2"):
        scenario.add(f"v{version}", f"vers={version}", named=True)
    scenario.start()
    for volume in scenario.volumes:
        scenario.announce(volume, volume.server.add_address())
    lab.daemon.refresh()
    for subnet in ("other", "main", None):
        for volume in scenario.volumes:
            scenario.arrived(volume)
        for volume in scenario.volumes if subnet else ():
            scenario.move(volume, subnet=subnet)
    assert "nft" not in lab.daemon.log()
    scenario.verify()


def test_a_planned_move_is_found_by_polling_alone(lab, scenario, volumes):
    lab.configure("[metadata]\ninterval = 5\n")
    lab.dns.set_ttl(5)
    scenario.start()

    old = [volume.server.address for volume in volumes]
    for volume, subnet in zip(volumes, cycle(["main", "other"])):
        scenario.announce(volume, volume.server.add_address(subnet=subnet))
    for volume in volumes:
        scenario.arrived(volume)
    assert "does not answer" not in lab.daemon.log()

    for volume, address in zip(volumes, old):
        volume.server.remove_address(address)
        volume.writer.wait_for_progress()
    scenario.verify()


@pytest.mark.parametrize("strategy", ["repoint", "redirect"])
def test_a_write_that_the_server_is_busy_with_survives_a_planned_move(lab, scenario, strategy):
    lab.configure(f'strategy = "{strategy}"')
    volume = scenario.add(options="vers=3,timeo=6000")  # the kernel will not ask again in time
    scenario.start()
    volume.writer.toggle_lock()
    lab.run(f"fsfreeze --freeze {volume.export.on_disk()}")
    try:
        lab.wait_until(lambda: "D" in lab.run("ps -o stat= -C nfsd").stdout)
        scenario.announce(volume, volume.server.add_address())
        lab.daemon.refresh()
        lab.wait_for(volume.name, address=volume.server.address)
    finally:
        lab.run(f"fsfreeze --unfreeze {volume.export.on_disk()}")
    volume.writer.wait_for_progress(timeout=30)
    volume.writer.toggle_lock()
    scenario.verify()


@pytest.mark.parametrize("strategy", ["repoint", "redirect"])
def test_a_planned_move_lets_a_slow_server_finish_its_calls_first(lab, scenario, strategy):
    lab.configure(f'strategy = "{strategy}"')
    volume = scenario.add(options="vers=4.2")
    scenario.start()
    lab.run(f"fsfreeze --freeze {volume.export.on_disk()}")
    thaw = lab.spawn(
        "until nft list tables | grep -q guestinit_hold; do sleep 0.2; done; sleep 1; "
        f"grep -o ,addr=[0-9.]* /proc/mounts; nft list tables; "
        f"fsfreeze --unfreeze {volume.export.on_disk()}"
    )
    old = volume.server.address
    lab.wait_until(lambda: "D" in lab.run("ps -o stat= -C nfsd").stdout)
    scenario.announce(volume, volume.server.add_address())
    lab.daemon.refresh()
    thaw.wait()
    assert f"addr={old}\n" in thaw.output() and "table ip guestinit" not in thaw.output()

    scenario.arrived(volume)
    assert "guestinit_hold" not in lab.run("nft list tables").stdout
    scenario.verify()


@pytest.fixture
def no_nftables(lab):
    lab.run("mount --bind /dev/null /usr/sbin/nft")
    yield
    lab.run("umount /usr/sbin/nft")


def test_without_nftables_an_idle_mount_makes_a_planned_move(lab, scenario, no_nftables):
    volume = scenario.add(options="vers=3")
    scenario.start(writers=False)
    scenario.announce(volume, volume.server.add_address())
    lab.daemon.refresh()
    scenario.arrived(volume)
    assert set(transports(lab)) == {volume.server.address}


@pytest.mark.parallel
def test_and_one_that_never_rests_waits_for_its_address_to_go(lab, scenario, no_nftables):
    """Nothing holds back its calls, so some writes meet a transport that is sending. The daemon's
    deadline and retry would hide one that is never woken, so most moves are made without it."""
    volume = scenario.add(options="vers=3,nconnect=4,timeo=50")
    scenario.start(writers=False)
    volume.writer = lab.writer(volume.mountpoint, lock=False)
    flood = "dd if=/dev/zero of=/mnt/data/flood bs=16M count=1 oflag=direct conv=notrunc"
    for _ in range(4):
        lab.spawn(f"while {flood} status=none; do :; done")
    lab.wait_until(lambda: "flood" in volume.export.listdir())
    old, new = volume.server.address, volume.server.add_address()
    scenario.announce(volume, new)
    lab.daemon.refresh()
    lab.wait_until(lambda: "it waits to be idle" in str(scenario.status(volume)))
    assert set(transports(lab)) == {old}
    volume.server.remove_address(old)
    scenario.arrived(volume, new)

    lab.daemon.kill()
    volume.server.add_address(old)
    lab.run(["python3", "-c", TO_AND_FRO, new, old], timeout=120)
    assert set(transports(lab)) == {old}
    volume.server.remove_address(new)
    volume.writer.wait_for_progress()
    volume.writer.verify(volume.export)


def test_writers_carry_on_after_a_long_outage_unless_a_rival_took_the_lock(lab, scenario, volumes):
    rivalled = scenario.add("rivalled", "vers=4.1", named=True)
    scenario.start()
    v3 = volumes[0]

    for volume in scenario.volumes:
        volume.server.remove_address()
    time.sleep(75)
    assert {volume["state"] for volume in lab.daemon.published()["volumes"]} == {"unreachable"}
    lab.wait_until(lambda: rivalled.export.rival_can_lock("records"))
    assert not v3.export.rival_can_lock("records")
    for volume, subnet in zip(scenario.volumes, cycle(["main", "other"])):
        scenario.move(volume, subnet=subnet)

    for volume in volumes:
        scenario.arrived(volume, timeout=90)
        assert volume.writer.longest_gap() > 75
    # The kernel fails the writer rather than let it write without its lock.
    assert "Input/output error" in lab.wait_until(rivalled.writer.errors)[0]
    lost = lab.wait_until(lambda: scenario.status(rivalled)["lost_locks"])
    assert f"({rivalled.writer.pid})" in lost and "ran out" in lost
    assert not any(scenario.status(volume)["lost_locks"] for volume in volumes)
    scenario.verify(*volumes)


@pytest.mark.parametrize("options", ["vers=3", "vers=4.1"])
def test_another_volume_is_refused_even_with_the_same_fsid_and_path(lab, scenario, options):
    busy, idle = scenario.add("busy", options), scenario.add("idle", options)
    other = scenario.add("other", options)
    scenario.start(writers=False)
    scenario.write(busy, other)
    strangers = {
        "busy": lab.server().export(fsid=busy.export.fsid),
        "idle": lab.server().export(fsid=idle.export.fsid),
        "other": lab.server().export(),
    }
    for stranger in strangers.values():
        stranger.write("records", "somebody else's")

    homes = [volume.server.address for volume in scenario.volumes]
    for volume in scenario.volumes:
        volume.server.remove_address()
        scenario.announce(volume, strangers[volume.name].server.address)
    for volume, home in zip(scenario.volumes, homes):
        status = lab.wait_for(volume.name, "blocked", address=home)
        assert f"not moving to {volume.host}" in status["reason"]
        assert f"guestinit remount {volume.name}" in status["reason"]
        assert lab.mounts()[volume.mountpoint]["addr"] == home

    for volume in scenario.volumes:
        scenario.move(volume)
    for volume in scenario.volumes:
        scenario.arrived(volume)
    scenario.verify(busy, other)
    for stranger in strangers.values():
        assert stranger.listdir() == ["records"]
        assert stranger.read("records") == "somebody else's"
