"""A name lists two nodes of one disk. The one in use is left only once it can do no harm."""

import time

import pytest

from tests.lab.versions import REAL_LEASE, Versions

STALL = 20
AT_ONCE = 40  # seconds, which is well short of a lease even on a busy host
SERVERS = ["default", "ganesha"]


def list_both(versions):
    nodes = versions.second_nodes()
    versions.point_at(versions.volumes, nodes)
    versions.lab.daemon.refresh()
    assert not versions.changes()
    return nodes


def fail_over(versions, nodes, timeout=AT_ONCE):
    def have_left():
        addresses = [versions.status(volume)["address"] for volume in versions.volumes]
        return addresses == [node.server.address for node in nodes]

    versions.lab.wait_until(have_left, versions.lab.daemon.published, timeout, every=0.3)


def finish_on(versions, nodes):
    """The old nodes are shut down, or they would keep their delegations for a while."""
    versions.each(lambda volume: volume.server.running and volume.server.stop())
    versions.arrive_at(nodes)
    versions.verify_writers(nodes)


@pytest.mark.parametrize("flavour", [pytest.param("default", marks=pytest.mark.core), "ganesha"])
def test_a_stalled_node_with_a_write_in_its_queue_is_not_left(lab, flavour):
    versions = Versions(lab, flavour, REAL_LEASE)
    versions.start_writers("overwrite")
    list_both(versions)

    versions.each(lambda volume: volume.server.stall(STALL))
    time.sleep(STALL - 5)
    versions.each(lambda volume: volume.writer.ask_to_stop())
    time.sleep(5)
    versions.each(lambda volume: volume.server.wake())
    time.sleep(3)  # for the queue to be worked off

    versions.verify_writers()
    assert not versions.changes()
    versions.arrive_at(versions.volumes)


@pytest.mark.parametrize("flavour", ["default", pytest.param("ganesha", marks=pytest.mark.slow)])
def test_a_stalled_node_is_left_at_once_if_no_change_is_unanswered(lab, flavour):
    versions = Versions(lab, flavour)
    versions.start(writers=False)
    versions.in_each_mount("echo answered >file")
    nodes = list_both(versions)

    versions.each(lambda volume: volume.server.stall(200))
    readers = [lab.spawn(["stat", "-fc", "%T", volume.mountpoint]) for volume in versions.volumes]
    fail_over(versions, nodes)
    lab.wait_until(lambda: all(reader.output() == "nfs\n" for reader in readers))


def test_a_node_that_has_reset_the_connection_is_left_at_once(lab):
    versions = Versions(lab)
    versions.start_writers("overwrite")
    nodes = list_both(versions)

    def reset(volume):
        """With a write unanswered."""
        volume.server.black_hole()
        volume.server.run("ss -K -t")
        volume.server.stop()
        volume.server.restore()

    versions.each(reset)
    fail_over(versions, nodes)
    finish_on(versions, nodes)


def test_a_silent_node_is_left_at_once_when_the_sources_withdraw_it(lab):
    lab.dns.set_ttl(5)
    versions = Versions(lab)
    versions.start_writers("overwrite")
    nodes = list_both(versions)

    versions.each(lambda volume: volume.server.black_hole())
    time.sleep(5)
    assert not versions.changes()
    versions.point_at(nodes)
    fail_over(versions, nodes)
    finish_on(versions, nodes)


@pytest.mark.slow
def test_a_silent_node_is_left_after_a_lease(lab):
    versions = Versions(lab)
    versions.start_writers("overwrite")
    nodes = list_both(versions)

    versions.each(lambda volume: volume.server.black_hole())
    time.sleep(REAL_LEASE - 5)
    assert not versions.changes()
    fail_over(versions, nodes, REAL_LEASE)
    finish_on(versions, nodes)


@pytest.mark.parametrize("flavour", SERVERS)
def test_a_second_address_of_the_same_running_server_is_used_at_once(lab, flavour):
    versions = Versions(lab, flavour, REAL_LEASE)
    versions.start_writers("overwrite")
    for volume in versions.volumes:
        versions.announce(volume, volume.server.address, volume.server.add_address())
    lab.daemon.refresh()

    versions.each(lambda volume: volume.server.remove_address(volume.server.addresses[0]))
    fail_over(versions, versions.volumes)
    versions.arrive_at(versions.volumes)
    versions.verify_writers()
