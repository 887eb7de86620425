"""A planned move loses no lock, and a lock that is lost otherwise is named, with the cause."""

import json
import re

import pytest

from tests.lab.servers import GRACE

VERSIONS = ("3", "4.0", "4.2")
HOLD = """
import fcntl, os, struct, sys, time
kind, file = sys.argv[1], os.open(sys.argv[2], os.O_RDONLY)
if kind == "flock":
    fcntl.flock(file, fcntl.LOCK_SH)
else:
    fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_RDLCK, 0, 0, 0, 0))
print("held", flush=True)
time.sleep(600)
"""
# As a program would that takes a lock after guestinit has decided to move, and before the hold.
LOCK_AT_THE_LAST_MOMENT = """
import contextlib, fcntl, sys
from guestinit.cli import main
from guestinit.linux import hold
held, file = hold.held, open("/mnt/data/late", "w")

@contextlib.contextmanager
def late(*arguments):
    fcntl.lockf(file, fcntl.LOCK_EX)
    with held(*arguments) as is_held:
        yield is_held

hold.held = late
sys.argv = ["guestinit", "refresh", "--json"]
main()
"""
# What the guest next door sends to lock a file, and which comes from the same address.
TAKE_A_LOCK = """
import sys
from guestinit.nfs import locks, rpc, v3
from guestinit.nfs.xdr import opaque, u32, u64
server = v3.Version3(rpc.Connection(sys.argv[1], 2049, 5))
file = server.lookup(server.open_export(sys.argv[2])[0], b"theirs")
lock = opaque(b"next-door") + opaque(file) + opaque(b"77@next-door") + u32(77) + u64(0) * 2
locks.lock_manager(sys.argv[1]).call(2, opaque(b"1") + u32(0, 1) + lock + u32(0, 3))
"""


def hold(lab, kind, path):
    holder = lab.spawn(["exec", "python3", "-SIc", HOLD, kind, path])
    lab.wait_until(lambda: holder.output() == "held\n", holder.output)
    return holder


def add_each_version(lab, scenario, flavour="default", versions=VERSIONS):
    server = lab.server(flavour)
    return server, [
        scenario.add(f"v{version}", f"vers={version}", server.export(f"/exports/{version}"), True)
        for version in versions
    ]


def start(lab, scenario):
    """Returns once the daemon has met the servers, and so can tell later whether they changed."""
    scenario.start()
    lab.daemon.refresh()


def events(lab, kind):
    lines = map(json.loads, lab.read("/var/lib/guestinit/events.jsonl").splitlines())
    return {event["subject"]: event["why"] for event in lines if event["kind"] == kind}


def assert_lost(lab, scenario, volumes, cause):
    for volume in volumes:
        lost = lab.wait_until(
            lambda v=volume: scenario.status(v).get("lost_locks"), f"{volume.name}'s loss", 90
        )
        holder = f"python3 ({volume.writer.pid}) on {volume.mountpoint}/records"
        assert lost == f"the locks of {holder} are lost: {cause}"
        assert lost in scenario.status(volume)["reason"]
        assert events(lab, "lost")[volume.name] == lost
    assert lab.daemon.published()["health"] == "degraded"


@pytest.mark.parametrize("version", ["4.0", "4.2"])
def test_a_planned_move_to_a_second_node_waits_for_each_kind_of_lock(lab, scenario, version):
    volume = scenario.add(options=f"vers={version}", named=True)
    volume.export.write("shared", "read under a delegation, if the server gives one")
    scenario.start()
    scenario.announce(volume, volume.server.add_address())
    lab.daemon.refresh()
    lab.wait_for("data", address=volume.server.address)  # the same server has the lock anyway

    old, node = volume.server.address, lab.server().serve(volume.export)
    holders = [hold(lab, kind, "/mnt/data/shared") for kind in ("flock", "ofd")]
    hold(lab, "flock", "/mnt/data")  # the server never hears of a lock on a folder

    scenario.announce(volume, node.server.address)
    lab.daemon.refresh()
    reason = lab.wait_for("data", "blocked", address=old, ready=True)["reason"]
    assert "would lose a lock" in reason
    assert f"python3 ({volume.writer.pid}) on /mnt/data/records" in reason
    assert not node.rival_can_lock("records")
    volume.writer.toggle_lock()
    for holder in holders:
        lab.daemon.refresh()
        reason = lab.wait_for("data", "blocked", address=old)["reason"]
        assert f"python3 ({holder.pid}) on /mnt/data/shared" in reason
        holder.kill()

    lab.wait_for("data", address=node.server.address)
    volume.writer.toggle_lock()
    assert lab.daemon.refresh()["health"] == "ok"
    scenario.verify()


def test_a_lock_that_is_taken_just_before_the_switch_stops_it(lab, scenario):
    volume = scenario.add(options="vers=4.2", named=True)
    lab.guestinit("refresh", check=True)
    scenario.announce(volume, lab.server().serve(volume.export).server.address)

    result = lab.run(["python3", "-c", LOCK_AT_THE_LAST_MOMENT], check=False)

    (status,) = json.loads(result.stdout)["volumes"]
    assert (status["state"], status["address"]) == ("blocked", volume.server.address)
    assert "a version 4 lock is held by python3" in status["reason"]


@pytest.mark.core
def test_locks_that_another_node_does_not_know_are_named_until_their_holders_end(lab, scenario):
    node = lab.server()
    server, volumes = add_each_version(lab, scenario, node.flavour)
    start(lab, scenario)
    for volume in volumes:
        node.serve(volume.export)

    server.stop()
    for volume in volumes:
        scenario.announce(volume, node.address)

    assert_lost(
        lab, scenario, volumes, f"{node.address} is another server, which does not know them"
    )
    assert all(volume.export.rival_can_lock("records") for volume in volumes)
    lab.daemon.restart()
    lab.daemon.refresh()
    assert lab.guestinit("status").returncode == 3
    assert all(scenario.status(volume)["lost_locks"] for volume in volumes)
    for volume in volumes:
        volume.writer.stop()
    lab.wait_until(lambda: lab.daemon.published()["health"] == "ok", lab.daemon.published, 20)


@pytest.mark.parametrize("flavour", ["default", pytest.param("ganesha", marks=pytest.mark.slow)])
def test_a_move_after_the_grace_period_says_so_even_if_a_rival_has_the_lock(lab, scenario, flavour):
    server, volumes = add_each_version(lab, scenario, flavour)
    start(lab, scenario)
    lab.spawn("while :; do flock /mnt/v4.2/busy true; sleep 0.3; done")  # looks like reclaims
    lab.daemon.refresh()

    server.remove_address()
    server.stop()
    server.start(grace=False)
    rival = "import fcntl, sys; fcntl.lockf(file := open(sys.argv[1], 'a'), 2); print(1); input()"
    path = volumes[0].export.on_disk("records")
    rival = lab.spawn(f'sleep 600 | python3 -uSIc "{rival}" {path}')
    lab.wait_until(rival.output)
    address = server.add_address()
    for volume in volumes:
        scenario.announce(volume, address)

    cause = f"{address} is a new instance of the server, and its grace period was over"
    assert_lost(lab, scenario, volumes, cause)


def test_an_outage_that_outlasts_the_lease_loses_only_the_locks_that_a_rival_took(lab, scenario):
    volumes = [scenario.add(f"v{version}", f"vers={version}") for version in ("4.0", "4.2")]
    server = volumes[0].server
    kept = scenario.add("kept", "vers=3", server.export("/exports/kept"))
    start(lab, scenario)

    for volume in volumes:
        volume.server.black_hole()
    for volume in volumes:
        lab.wait_until(lambda v=volume: v.export.rival_can_lock("records"), "the lease to end", 90)
    for volume in volumes:
        volume.server.restore()

    for volume in volumes:
        assert_lost(lab, scenario, [volume], f"their lease at {volume.server.address} ran out")
        assert "Input/output error" in lab.wait_until(volume.writer.errors)[0]
    scenario.arrived(kept)
    assert "kept" not in events(lab, "lost")
    scenario.verify(kept)


@pytest.mark.slow
def test_a_loss_while_the_daemon_is_stopped_is_found_and_not_laid_on_a_later_holder(lab, scenario):
    server, volumes = add_each_version(lab, scenario)
    start(lab, scenario)
    lab.daemon.stop()

    server.stop()
    server.start(grace=False)
    for volume in volumes[1:]:
        lab.wait_until(volume.writer.errors, f"the kernel to give up {volume.name}'s lock", 90)
    later = [hold(lab, "flock", f"{volume.mountpoint}/records.unsynced") for volume in volumes]
    lab.daemon.start()

    cause = f"{server.address} is a new instance of the server, and its grace period was over"
    assert_lost(lab, scenario, volumes, cause)
    assert all(holder.running() for holder in later)


@pytest.fixture
def no_delegations(lab):
    """Under one the kernel keeps a lock to itself, and a `flock` would not wait for it."""
    lab.run("echo 0 >/proc/sys/fs/leases-enable")
    yield
    lab.run("echo 1 >/proc/sys/fs/leases-enable")


@pytest.mark.core
@pytest.mark.usefixtures("no_delegations")
def test_reclaimed_locks_are_not_called_lost_although_the_kernel_counts_a_waiter(lab, scenario):
    server, volumes = add_each_version(lab, scenario)
    if not server.remembers_clients:
        pytest.skip("this server lets no version 4 client reclaim")
    start(lab, scenario)
    waiters = [lab.spawn(f"exec flock {volume.mountpoint}/records true") for volume in volumes]
    lab.wait_until(lambda: all(len(lab.listdir(f"/proc/{w.pid}/fd")) > 3 for w in waiters))

    volumes[-1].export.write("log", "")
    lab.run("test -w /mnt/v4.2/log")
    server.remove_address()
    # The server refuses this open at first, as it would refuse a reclaim.
    opener = lab.spawn(": >>/mnt/v4.2/log")
    lab.wait_until(lambda: "nfs4_file_open" in lab.read(f"/proc/{opener.pid}/stack"))
    server.restart(move=True)
    for volume in volumes:
        scenario.announce(volume, server.address)
    for volume in volumes:
        scenario.arrived(volume, timeout=GRACE + 60)

    assert "lost 1 locks" in (log := lab.run("dmesg").stdout) or "Lock reclaim failed" in log
    lab.daemon.refresh()
    assert re.search(r"OPEN_NOATTR: .* [1-9][0-9]*\n", lab.read("/proc/self/mountstats"))
    assert not events(lab, "lost")
    assert not any(volume.export.rival_can_lock("records") for volume in volumes)


def test_behind_a_nat_stranded_locks_are_left_and_so_are_other_guests(lab, scenario):
    volume = scenario.add(options="vers=3", named=True)
    server, shared = volume.server, "192.0.2.9"
    lab.run(f"""
        ip address add {shared}/24 dev eth0
        nft 'table ip router {{ chain out {{ type nat hook postrouting priority 90;
            ip daddr 192.0.2.100-192.0.2.250 snat to {shared}; }}; }}'
    """)
    scenario.start()
    volume.export.write("theirs", "")
    lab.run(["python3", "-c", TAKE_A_LOCK, server.address, volume.export.path])
    assert not volume.export.rival_can_lock("theirs")

    scenario.announce(volume, server.add_address())
    lab.daemon.refresh()
    scenario.arrived(volume)
    assert lab.daemon.refresh()["health"] == "ok"
    assert not volume.export.rival_can_lock("theirs")

    scenario.arrived(volume, scenario.move(volume))
    volume.writer.toggle_lock()
    lab.wait_until(lambda: f"sees this guest as {shared}" in scenario.status(volume)["reason"])
    assert (scenario.status(volume)["stranded_locks"], lab.status()["health"]) == (True, "degraded")
    assert not volume.export.rival_can_lock("records")
    assert not volume.export.rival_can_lock("theirs")
