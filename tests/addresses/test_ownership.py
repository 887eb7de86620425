"""The agent beside an administrator and a network manager, and with nothing but the kernel."""

import json
import time

import pytest

from guestinit.addresses.linux import backend
from guestinit.addresses.pacing import Pacing
from tests.addresses.namespaces import actions, listed, states, until

V4, V6 = "192.0.2.77/24", "2001:db8::77/64"
ROUTED = listed(
    {"address": V4, "gateway": "192.0.2.1"},
    {"address": V6, "gateway": "2001:db8::1", "kind": "ephemeral"},
)
ATTACHED = {V4: "attached", V6: "attached"}


def test_f25_repeats_and_a_lost_reply_are_harmless(guest, monkeypatch):
    before = guest.snapshot()
    with monkeypatch.context() as patch:
        patch.setattr(backend, "WORKER", "tests.addresses.workers:mute")
        assert states(guest.reconcile(ROUTED)) == ATTACHED
        attached = guest.snapshot()
        assert guest.reconcile(ROUTED).actions == ()
        assert guest.snapshot() == attached
    for _ in range(2):
        assert guest.reconcile("[]").statuses == ()
        assert guest.snapshot() == before


def test_f26_what_a_network_restart_wipes_is_restored(guest, peer):
    guest.reconcile(ROUTED)
    attached = guest.snapshot()

    guest.ip("rule del from 192.0.2.77", "route del 2001:db8::/64 proto 103")
    assert actions(guest.reconcile(ROUTED)) == [("restore", V4), ("restore", V6)]
    assert guest.snapshot() == attached

    guest.ip(
        "addr flush dev eth0 scope global",
        "addr add 192.0.2.50/24 dev eth0",
        "addr add 2001:db8::50/64 dev eth0",
    )
    assert states(guest.reconcile(ROUTED)) == ATTACHED
    assert guest.snapshot() == attached
    assert peer.reaches("192.0.2.77") and peer.reaches("2001:db8::77")


def test_f26_a_renewed_lease_stays_the_source_of_the_guests_own_traffic(guest, peer):
    both = listed(V4, "192.0.2.78/24")
    guest.sysctl("ipv4/conf/eth0/promote_secondaries", 1)
    guest.reconcile(both)
    caller = peer.connect("192.0.2.77")
    guest.ip(
        "addr del 192.0.2.50/24 dev eth0",
        "addr add 192.0.2.50/24 dev eth0",
        "route add default via 192.0.2.1 src 192.0.2.50",
    )
    assert guest.source_towards("192.0.2.1") == "192.0.2.77"

    assert set(states(guest.reconcile(both)).values()) == {"attached"}
    assert guest.source_towards("192.0.2.1") == "192.0.2.50"
    assert "default via 192.0.2.1" in guest.ip("route show")
    assert caller.recv(64) == b"192.0.2.1"
    assert guest.reconcile(both).actions == ()


def test_f27_an_administrators_addresses_routes_and_rules_survive(guest):
    guest.ip(
        "addr add 192.0.2.88/24 dev eth0 metric 100",
        "addr add 2001:db8::88/64 dev eth0",
        "route add 203.0.113.0/24 via 192.0.2.1 proto 103",
        "route add default via 192.0.2.1 table 7",
        "route add blackhole 198.18.0.0/15",
        "route add 10.0.0.0/8 nexthop via 192.0.2.1 nexthop via 192.0.2.2",
        "rule add from 192.0.2.77 lookup 7 pref 32000",
    )
    before = guest.snapshot()
    assert states(guest.reconcile(ROUTED)) == ATTACHED
    assert before < guest.snapshot()
    guest.forget()
    guest.reconcile("")
    assert guest.snapshot() == before


def test_an_address_that_an_administrator_put_there_never_becomes_ours(guest):
    guest.ip(f"addr add {V4} dev eth0", "addr add 2001:db8::77/128 dev lo")
    until(lambda: any(line.startswith("local 2001:db8::77") for line in guest.snapshot()))
    before = guest.snapshot()
    outcome = guest.reconcile(listed(V4, V6, "192.0.2.50/24"))
    assert set(states(outcome).values()) == {"blocked"}
    assert "somebody else put 192.0.2.77/24 on eth0" in outcome.problems[0].message
    assert guest.reconcile("").actions == ()
    assert guest.snapshot() == before


def test_an_administrator_takes_an_address_over_by_replacing_it(guest):
    guest.reconcile(ROUTED)
    guest.ip(f"addr replace {V4} dev eth0", f"addr replace {V6} dev eth0")
    assert guest.reconcile("").actions == ()
    assert {V4, V6} < {*guest.addresses()}
    assert not any("proto 103" in line for line in guest.snapshot())


def test_the_primary_address_is_not_taken_while_it_is_missing(guest):
    nics = json.dumps([{"mac": guest.link()["address"], "ips": ["192.0.2.50/24"]}])
    guest.ip("addr del 192.0.2.50/24 dev eth0")
    assert states(guest.reconcile(listed("192.0.2.50/24"), nics)) == {"192.0.2.50/24": "blocked"}
    assert guest.addresses() == ["2001:db8::50/64"]


def test_a_new_agent_knows_its_addresses_even_on_a_renamed_interface(guest):
    guest.sysctl("ipv6/conf/eth0/keep_addr_on_down", 1)
    guest.reconcile(ROUTED)
    guest.ip("link set eth0 down", "link set eth0 name lan0", "link set lan0 up")
    guest.forget()

    unread = guest.reconcile(None)
    assert [(s["address"], s["kind"], s["state"]) for s in unread.statuses] == [
        (V4, "floating", "attached"),
        (V6, "ephemeral", "attached"),
    ]
    for unusable in ("<html>", ROUTED[:-3], '[{"adress": "192.0.2.77/24"}]'):
        assert states(guest.reconcile(unusable)) == ATTACHED
    assert states(guest.reconcile(listed("192.0.2.77/99"))) == {"192.0.2.77/99": "invalid"}
    assert guest.addresses("lan0") == ["192.0.2.50/24", V4, "2001:db8::50/64"]
    guest.reconcile("")
    assert guest.addresses("lan0") == ["192.0.2.50/24", "2001:db8::50/64"]


def test_the_first_address_of_a_subnet_does_not_take_the_others_with_it(guest, each_pyroute2):
    guest.reconcile(listed("198.51.100.7/24", "198.51.100.8/24"))
    guest.ip("addr add 198.51.100.9/24 dev eth0")
    guest.reconcile(listed("198.51.100.8/24"))
    assert {*guest.addresses()} == {
        "192.0.2.50/24",
        "198.51.100.8/24",
        "198.51.100.9/24",
        "2001:db8::50/64",
    }
    assert guest.sysctl("ipv4/conf/eth0/promote_secondaries") == "0"


def test_addresses_come_back_after_the_link_flaps(guest, peer):
    guest.reconcile(ROUTED)
    attached = guest.snapshot()
    guest.ip("link set eth0 down")
    down = guest.reconcile(ROUTED)
    assert [status["reason"] for status in down.statuses] == ["eth0 is down"] * 2
    assert down.actions == ()

    guest.ip("link set eth0 up", "addr add 2001:db8::50/64 dev eth0")
    guest.wait_until_up()
    assert states(guest.reconcile(ROUTED)) == ATTACHED
    assert guest.snapshot() == attached
    assert peer.reaches("192.0.2.77") and peer.reaches("2001:db8::77")


def test_there_is_no_busy_fight_with_something_that_keeps_removing_an_address(guest):
    now = time.monotonic()
    guest.agent._pacing = Pacing(lambda: now)
    restores = 0
    while (outcome := guest.reconcile(listed(V4))).actions and restores < 10:
        restores += 1
        guest.ip(f"addr del {V4} dev eth0")
    assert restores == 4
    assert "keeps removing it" in outcome.statuses[0]["reason"]
    now += outcome.retry
    assert states(guest.reconcile(listed(V4))) == {V4: "attached"}


@pytest.mark.parametrize("allowed", [[], ["192.0.2.64/26"]])
def test_anti_spoofing_is_warned_of_and_stops_nothing(guest, allowed):
    nic = {"mac": guest.link()["address"], "ips": ["192.0.2.50/24"], "allowed_ips": allowed}
    outcome = guest.reconcile(listed(V4), json.dumps([nic]))
    assert states(outcome) == {V4: "attached"}
    assert ["add 192.0.2.77 to allowed_ips" in p.message for p in outcome.problems] == (
        [] if allowed else [True]
    )


def test_nothing_is_detached_while_the_addresses_attached_by_command_are_unknown(guest):
    guest.reconcile(listed(V4))
    guest.forget(overrides_error="it is damaged")
    assert states(guest.reconcile("")) == {V4: "attached"}
