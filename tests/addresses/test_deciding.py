"""The decisions that need no kernel: which link, which way, and when."""

import json
from ipaddress import ip_address, ip_interface, ip_network
from itertools import product

import pytest

from guestinit.addresses import listing, placement
from guestinit.addresses.backend import way_to
from guestinit.addresses.linux import steps
from guestinit.addresses.model import KINDS, SLOTS, Assigned, Failure, Link, Network, Route
from guestinit.addresses.pacing import Pacing
from guestinit.errors import GuestinitError

A, B = "02:00:00:00:00:0a", "02:00:00:00:00:0b"
ETH0, ETH1 = Link("eth0", 2, A), Link("eth1", 3, B)
DEFAULT = Route(ip_network("0.0.0.0/0"), ETH1, ip_address("198.51.100.1"))
NETWORK = Network(
    (Link("lo", loopback=True), ETH0, ETH1),
    (
        Assigned(ip_interface("192.0.2.50/24"), ETH0),
        Assigned(ip_interface("198.51.100.50/24"), ETH1),
    ),
    (DEFAULT,),
)
NICS = placement.read_nics(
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
    ours = Assigned(ip_interface(address), link, ours=True)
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
    _, network = with_ours("192.0.2.7/24", ETH0, NETWORK._replace(addresses=()))
    assert choose("192.0.2.7/24", network) == "eth0"


def test_a_way_uses_nothing_that_goes_with_the_leaving_address():
    ours, network = with_ours("203.0.113.7/24", ETH0)

    def way(*routes):
        found = way_to("10.9.0.1", network._replace(routes=routes), [ours])
        return found and (str(found.source), found.link.name)

    beyond = Route(ip_network("10.9.0.0/16"), ETH0, ip_address("192.0.2.1"))
    assert way(beyond, DEFAULT) == ("192.0.2.50", "eth0")
    assert way(beyond._replace(source=ours.address.ip), DEFAULT) == ("198.51.100.50", "eth1")
    assert way(beyond._replace(gateway=ip_address("203.0.113.1"))) is None
    assert way(Route(beyond.destination, None), DEFAULT) is None


def test_every_mark_survives_the_kernel_and_common_metrics_are_no_mark():
    seen = NETWORK.addresses[0]
    for slot, kind, finished in product(range(SLOTS), KINDS, (True, False)):
        ours = seen._replace(ours=True, slot=slot, kind=kind, finished=finished)
        assert steps.is_mark(steps.mark(ours))
        assert steps.as_marked(seen, steps.mark(ours)) == ours
    assert not any(map(steps.is_mark, (0, 100, 1024, 20100, 2**31 - 1, 2**32 - 1)))


def test_a_lasting_fight_settles_at_one_change_a_minute_and_is_later_forgotten():
    placed, now, changes = Assigned(ip_interface("192.0.2.7/24"), ETH0), 0, []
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
    placed, now = Assigned(ip_interface("192.0.2.7/24"), ETH0), 0
    pacing = Pacing(lambda: now)
    for now, least, most in [(0, 0.5, 1.5), (60, 3, 9), *[(86400, 15, 45)] * 9]:  # noqa: B007
        pacing.record(placed, Failure("in use", touched=False))
        assert least <= pacing.retry(placed) <= most
        assert pacing.pause(placed) == 0
