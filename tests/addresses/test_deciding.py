"""The decisions that need no kernel: which link, which way, and when."""

import json
from ipaddress import ip_address, ip_interface, ip_network

import pytest

from guestinit.addresses import listing, nics, placement, ways
from guestinit.addresses.linux import marks
from guestinit.addresses.model import (
    KINDS,
    SLOTS,
    Assigned,
    Failure,
    Link,
    Mark,
    Network,
    Placed,
    Route,
)
from guestinit.addresses.pacing import Pacing
from guestinit.errors import GuestinitError

A, B = "02:00:00:00:00:0a", "02:00:00:00:00:0b"
DEFAULT = Route(ip_network("0.0.0.0/0"), "eth1", ip_address("198.51.100.1"))
NETWORK = Network(
    (Link("lo", loopback=True), Link("eth0", 2, A), Link("eth1", 3, B)),
    (
        Assigned(ip_interface("192.0.2.50/24"), "eth0"),
        Assigned(ip_interface("198.51.100.50/24"), "eth1"),
    ),
    (DEFAULT,),
)
NICS = nics.read(
    json.dumps(
        [
            {"interface": "net0", "mac": A, "ips": ["dhcp"], "primary": True},
            {"interface": "net1", "mac": B, "ip": "10.1.0.5", "netmask": "255.255.0.0"},
        ]
    )
)


def choose(address, network=NETWORK, described=(), **fields):
    return placement.choose(listing.parse({"address": address, **fields}), network, described).name


def with_ours(address, link, network=NETWORK):
    ours = Assigned(ip_interface(address), link, Mark(0))
    return ours, network._replace(addresses=(*network.addresses, ours))


def test_an_address_goes_on_its_subnet_or_else_on_the_primary_interface():
    assert choose("192.0.2.7") == "eth0"
    assert choose("203.0.113.7/24") == choose("2001:db8::7/64") == "eth1"
    assert choose("203.0.113.7/24", described=NICS) == "eth0"
    assert choose("10.1.0.7/16", described=NICS) == "eth1"
    with pytest.raises(GuestinitError, match="give its mac or interface"):
        choose("203.0.113.7/24", NETWORK._replace(routes=()))


def test_a_mac_or_a_name_overrules_the_subnet():
    assert choose("192.0.2.7/24", mac=B) == choose("192.0.2.7/24", interface="ETH1") == "eth1"
    assert choose("192.0.2.7/24", described=NICS, interface="net1") == "eth1"
    with pytest.raises(GuestinitError, match="eth0 does not have the MAC"):
        choose("192.0.2.7/24", interface="eth0", mac=B)


def test_the_mac_of_a_bridged_port_means_the_bridge():
    bridged = Network((Link("eth0", 2, A, enslaved=True), Link("br0", 3, A)))
    assert choose("192.0.2.7/24", bridged, mac=A) == "br0"


def test_an_address_does_not_wander_while_its_subnet_is_missing():
    _, network = with_ours("192.0.2.7/24", "eth0", NETWORK._replace(addresses=()))
    assert choose("192.0.2.7/24", network) == "eth0"


def test_a_way_uses_nothing_that_goes_with_the_leaving_address():
    ours, network = with_ours("203.0.113.7/24", "eth0")
    server = ip_address("10.9.0.1")

    def way(*routes):
        found = ways.find(network._replace(routes=routes), server, [ours])
        return found and (str(found.source), found.link)

    beyond = Route(ip_network("10.9.0.0/16"), "eth0", ip_address("192.0.2.1"))
    assert way(beyond, DEFAULT) == ("192.0.2.50", "eth0")
    assert way(beyond._replace(source=ours.address.ip), DEFAULT) == ("198.51.100.50", "eth1")
    assert way(beyond._replace(gateway=ip_address("203.0.113.1"))) is None
    assert way(Route(beyond.destination, None), DEFAULT) is None


def test_every_mark_survives_the_kernel_and_common_metrics_are_no_mark():
    for mark in (Mark(s, k, f) for s in range(SLOTS) for k in KINDS for f in (True, False)):
        assert marks.decode(marks.encode(mark)) == mark
    assert not any(map(marks.decode, (0, 100, 1024, 20100, 2**31 - 1, 2**32 - 1)))


def test_a_lasting_fight_settles_at_one_change_a_minute_and_is_later_forgotten():
    placed, now, changes = Placed(ip_interface("192.0.2.7/24"), "eth0", 0), 0, []
    pacing = Pacing(lambda: now)
    for now in range(3600):
        if not pacing.pause(placed):
            pacing.record(placed, None)
            changes.append(now)
    assert changes[-1] - changes[-11] == 600
    now += 600
    pacing.record(placed, None)
    assert pacing.pause(placed) == 0


def test_a_duplicate_is_probed_for_less_often_as_it_lasts_but_never_refused_a_try():
    placed, now = Placed(ip_interface("192.0.2.7/24"), "eth0", 0), 0
    pacing = Pacing(lambda: now)
    for now, least, most in [(0, 0.5, 1.5), (60, 3, 9), *[(86400, 15, 45)] * 9]:  # noqa: B007
        pacing.record(placed, Failure("in use", touched=False))
        assert least <= pacing.retry(placed) <= most
        assert pacing.pause(placed) == 0
