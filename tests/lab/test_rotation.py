"""Names that give one of their addresses to each query, on versions 3, 4.0 and 4.2."""

import time

import pytest

from tests.fleet.guests import dns_bound
from tests.lab.versions import REAL_LEASE, Versions

TTL, STALL = 5, 15


def rotating(lab, is_cached=False, **options):
    lab.dns.set_ttl(TTL)
    if is_cached:
        lab.dns.put_a_cache_in_front()
    lab.dns.rotate()
    return Versions(lab, **options)


def addresses(versions):
    return [versions.status(volume)["address"] for volume in versions.volumes]


def rotate_for(lab, versions, seconds):
    """Until each name has also been asked often enough to have shown another address."""

    def have_been_asked():
        queries = lab.dns.queries()[before:]
        return all(queries.count(("A", volume.host)) >= 6 for volume in versions.volumes)

    before = len(lab.dns.queries())
    time.sleep(seconds)
    lab.wait_until(have_been_asked, timeout=90)


def test_two_healthy_nodes_cost_no_lock_and_no_move(lab):
    versions, began = rotating(lab), time.monotonic()
    versions.start_writers(lock=True)
    first = addresses(versions)
    versions.point_at(versions.volumes, versions.second_nodes())
    rotate_for(lab, versions, 3 * TTL)
    lab.daemon.restart()
    report = lab.daemon.refresh()

    assert (addresses(versions), versions.changes(), report["health"]) == (first, [], "ok")
    assert [volume["pending"] for volume in report["volumes"]] == [None] * 3
    assert len(lab.dns.queries()) < dns_bound(time.monotonic() - began)
    versions.verify()


def test_a_stalled_node_does_not_look_withdrawn(lab):
    versions = rotating(lab, lease=REAL_LEASE)
    versions.start_writers("overwrite")
    versions.point_at(versions.volumes, versions.second_nodes())
    lab.wait_until(lambda: lab.read("/run/guestinit/names.latest").count(" +") == 3, timeout=120)

    versions.each(lambda volume: volume.server.stall(STALL))
    time.sleep(STALL)
    versions.each(lambda volume: volume.server.wake())
    versions.arrive_at(versions.volumes)
    versions.verify_writers()
    assert not versions.changes()


@pytest.mark.parametrize("is_cached", [False, True], ids=["direct", "cached"])
def test_three_addresses_of_one_server_are_kept_until_one_is_withdrawn_or_dies(lab, is_cached):
    versions = rotating(lab, is_cached)

    def announce(without=(None,) * 3):
        for volume, gone in zip(versions.volumes, without):
            lab.dns.records[volume.host] = [a for a in volume.server.addresses if a != gone]
        lab.dns.reload()

    def leave(old):
        lab.wait_until(lambda: not {*old} & {*addresses(versions)}, timeout=120)
        versions.each(lambda volume: volume.writer.wait_for_progress())

    versions.each(lambda volume: (volume.server.add_address(), volume.server.add_address()))
    announce()
    versions.start_writers()
    first = addresses(versions)
    rotate_for(lab, versions, 4 * TTL)
    assert (addresses(versions), versions.changes()) == (first, [])

    announce(without=first)
    lab.wait_until(
        lambda: lab.daemon.refresh() and not {*first} & {*addresses(versions)}, "", 180, 5
    )
    leave(first)
    second = addresses(versions)
    assert len(versions.changes()) == 3

    lab.dns.stop()  # so only what the name has lately given can lead there
    versions.each(lambda volume, address: volume.server.remove_address(address), second)
    leave(second)
    assert not {*first} & {*addresses(versions)}
    versions.verify_writers()


def test_a_cut_over_and_its_roll_back_each_take_one_refresh_behind_a_cache(lab):
    lab.dns.set_ttl(3000)
    lab.dns.put_a_cache_in_front()
    versions = Versions(lab)
    versions.start_writers()
    first = addresses(versions)
    for places in (versions.each(lambda volume: volume.server.add_address()), first):
        for volume, address in zip(versions.volumes, places):
            lab.dns.set(volume.host, address)
        lab.dns.refill_cache(versions.volumes[0].host)
        lab.daemon.refresh()
        versions.each(lambda volume, address: versions.arrived(volume, address, 150), places)
    versions.verify_writers()
