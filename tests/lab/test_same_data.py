"""Another instance of a server that lacks nothing is followed, with every byte."""

import signal
import time
import uuid

import pytest

from tests.lab.soak import STORAGE_VM
from tests.lab.versions import Versions

MIB = 1 << 20
HOLDER = """
cd {}; for name in truncated replaced removed; do echo ours >$name.closed; done
exec 3>truncated 4>replaced 5>removed; cd /
for file in 3 4 5; do echo ours >&$file; sync /proc/self/fd/$file; done
echo open; exec sleep infinity
"""
MEDDLING = """
for kind in "" .closed; do
    : >truncated$kind; echo theirs >new; mv new replaced$kind; rm removed$kind
done
"""


def follow(versions, places=None):
    places = places or versions.volumes
    versions.point_at(places)
    versions.lab.daemon.refresh()  # in time for the lab's short grace period
    versions.arrive_at(places)
    assert {event["kind"] for event in versions.changes()} <= {"moved"}


@pytest.mark.parametrize(
    "moves", [pytest.param(True, marks=pytest.mark.core), False], ids=["elsewhere", "in-its-place"]
)
def test_the_same_disk_after_a_power_cut_under_a_streaming_writer(lab, moves):
    versions = Versions(lab, has_journal=True)
    versions.each(lambda volume: volume.server.throttle(8))
    versions.start_writers("stream")

    def cut(volume):
        """In the midst of a burst. Returns how much of what it had shown is lost."""
        lab.wait_until(lambda: MIB <= volume.export.size("records") % (4 * MIB) <= 2 * MIB)
        volume.server.black_hole()
        shown = volume.export.size("records")
        volume.server.cut_power()
        return shown - volume.export.size("records")

    def come_back(volume):
        if moves:
            volume.server.move()
        volume.server.restore_power()
        volume.server.throttle(16)

    lost = versions.each(cut)
    assert max(lost) > 0
    versions.each(come_back)
    follow(versions)
    versions.verify_writers()


def test_a_clean_restart(lab):
    versions = Versions(lab)
    versions.start_writers("overwrite", lock=True)
    assert versions.check(versions.volumes) == [(0, None, "same-server")] * 3
    versions.each(lambda volume: volume.server.restart(move=True))
    follow(versions)
    versions.verify()


def test_a_second_node_on_the_same_disk(lab):
    versions = Versions(lab)
    nodes = versions.second_nodes()
    versions.start_writers()
    assert versions.check(nodes) == [(0, None, "same-data")] * 3

    versions.each(lambda volume: (volume.server.remove_address(), volume.server.stop()))
    follow(versions, nodes)
    versions.verify_writers(nodes)


@pytest.mark.parametrize(
    "kind", ["overwrite", *(pytest.param(k, marks=pytest.mark.slow) for k in ("append", "sqlite"))]
)
def test_a_replica_that_was_synced_after_the_last_write(lab, kind):
    versions = Versions(lab)
    servers = versions.servers()
    versions.start_writers(kind, pause=1)
    versions.in_each_mount("echo closed >closed; sync records.unsynced")

    def replicate(volume, server):
        volume.writer.wait_for_progress(every=0.02)  # it then rests, and holds no lock
        volume.writer.process.signal(signal.SIGSTOP)
        time.sleep(1)
        replica = server.serve(volume.export.snapshot())
        volume.server.remove_address()
        volume.writer.process.signal(signal.SIGCONT)
        return replica

    replicas = versions.each(replicate, servers)
    follow(versions, replicas)
    versions.verify_writers(replicas)


@pytest.mark.parametrize("is_any_left", [True, False], ids=["some", "all"])
def test_another_client_has_truncated_replaced_and_removed_our_files(lab, is_any_left):
    """With none of them left as it was, it takes a root handle with a UUID."""
    versions = Versions(lab, fsid=None if is_any_left else uuid.uuid4())
    versions.start_writers() if is_any_left else versions.start(writers=False)
    holders = [lab.spawn(HOLDER.format(volume.mountpoint)) for volume in versions.volumes]
    lab.wait_until(lambda: all(holder.output() == "open\n" for holder in holders))
    time.sleep(2)

    versions.each(lambda volume: (volume.server.remove_address(), volume.server.stop()))
    versions.on_each_disk(MEDDLING)
    versions.each(lambda volume: (volume.server.move(), volume.server.start()))
    follow(versions)
    if is_any_left:
        versions.verify_writers()
    else:
        versions.in_each_mount("echo next >next")
        assert [volume.export.read("next") for volume in versions.volumes] == ["next\n"] * 3


def test_the_servers_clock_has_been_set_back(lab):
    """The guest's is too, as they share a kernel. Files and folders then seem to get older."""
    versions = Versions(lab)
    versions.start_writers()
    others = versions.each(
        lambda v: lab.writer(v.mountpoint, name="one", kind="overwrite", lock=False)
    )
    time.sleep(2)

    lab.call("set_clock", time.time() - 3600)
    versions.in_each_mount("echo later >later")
    time.sleep(2)
    versions.each(lambda volume: (volume.server.remove_address(), volume.server.restart(move=True)))
    follow(versions)
    versions.verify_writers()
    versions.each(lambda volume, writer: writer.verify(volume.export), others)


def test_ganesha_and_both_kinds_of_triton_server_after_a_reboot(lab):
    """Triton's second kind is played by Ganesha with a new fsid, and its first by two servers."""
    versions = Versions(lab, "ganesha", path=STORAGE_VM)
    for flavour in ("sdc-nfs", "triton1"):
        versions.add(flavour, export=lab.server(flavour).export(), named=True)
    versions.start_writers("overwrite", pause=0.2)

    versions.each(lambda v: v.server.restart(move=True, new_fsid=v.name != "triton1"))
    follow(versions)
    versions.verify_writers()
