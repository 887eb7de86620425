"""Attaching and detaching over real netlink, as a peer on the same link sees it."""

import json
import os
import subprocess
import sys
import threading
from importlib.machinery import PathFinder

import pytest

from guestinit.addresses.linux import backend, neighbours
from guestinit.config import Entry
from tests.addresses.namespaces import Host, Switch, actions, listed, states

V4, V6 = "192.0.2.77/24", "2001:db8::77/64"
BOTH = listed(V4, V6)
IPS = ("192.0.2.77", "2001:db8::77")


def test_a_peer_reaches_the_addresses_after_attach_and_not_after_detach(guest, peer, each_pyroute2):
    before = guest.snapshot()
    assert all(map(peer.misses, IPS))

    outcome = guest.reconcile(BOTH)
    assert outcome.statuses[0] == {
        "address": V4,
        "interface": "eth0",
        "kind": "floating",
        "state": "attached",
        "reason": None,
    }
    assert actions(outcome) == [("attach", V4), ("attach", V6)]
    assert (outcome.problems, outcome.retry) == ((), None)
    assert all(map(peer.reaches, IPS))
    assert guest.source_towards("192.0.2.1") == "192.0.2.50"
    assert guest.source_towards("2001:db8::76") == "2001:db8::50"
    assert guest.reconcile(BOTH).actions == ()

    assert set(actions(guest.reconcile(""))) == {("detach", V4), ("detach", V6)}
    assert all(map(peer.misses, IPS))
    assert peer.reaches("192.0.2.50")
    assert guest.snapshot() == before
    assert guest.reconcile("").actions == ()


def test_the_worker_runs_the_version_under_test(each_pyroute2, monkeypatch):
    monkeypatch.setattr(backend, "WORKER", "tests.addresses.workers:which_pyroute2")
    message = backend.perform({"": []})[""].reason
    assert message.endswith(PathFinder.find_spec("pyroute2").origin)


def test_an_address_is_handed_from_one_guest_to_another(switch, guest, peer):
    heir = switch.host("192.0.2.60/24", "2001:db8::60/64")
    guest.reconcile(BOTH)
    assert all(map(peer.reaches, IPS))

    early = heir.reconcile(BOTH)
    assert states(early) == {V4: "blocked", V6: "blocked"}
    assert all(guest.link()["address"] in status["reason"] for status in early.statuses)
    assert 0 < early.retry < 10
    assert heir.addresses() == ["192.0.2.60/24", "2001:db8::60/64"]

    guest.reconcile("")
    assert states(heir.reconcile(BOTH)) == {V4: "attached", V6: "attached"}
    # The peer has sent nothing since, so only the announcements can have told it.
    for ip in IPS:
        assert heir.link()["address"] in peer.ip(f"neigh show {ip}")
    assert all(map(peer.reaches, IPS))


def test_two_guests_that_probe_at_once_do_not_both_attach(switch, guest, monkeypatch):
    rival = switch.host("192.0.2.60/24", "2001:db8::60/64")
    monkeypatch.setattr(neighbours, "PROBE_GAP", 0.3)
    threads = [threading.Thread(target=host.reconcile, args=(BOTH,)) for host in (guest, rival)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not {*guest.addresses()} & {*rival.addresses()}


def test_a_neighbour_that_is_looking_for_the_address_is_no_duplicate(guest, peer, monkeypatch):
    monkeypatch.setattr(neighbours, "PROBE_GAP", 0.1)
    for version in ("ipv4", "ipv6"):
        peer.sysctl(f"{version}/neigh/eth0/retrans_time_ms", 50)
        peer.sysctl(f"{version}/neigh/eth0/mcast_solicit", 1000)
    assert all(map(peer.misses, IPS))
    assert states(guest.reconcile(BOTH)) == {V4: "attached", V6: "attached"}


def test_an_address_with_its_own_gateway_answers_through_it(switch, guest, each_pyroute2):
    router = switch.host("198.51.100.1/24", "2001:db8:1::1/64", "fe80::1/64")
    router.sysctl("ipv4/ip_forward", 1)
    router.sysctl("ipv6/conf/all/forwarding", 1)
    router.ip("route add 198.18.0.7/32 dev eth0")
    beyond = Switch(switch.cleanup)
    beyond.plug(router, "eth1", "203.0.113.1/24", "2001:db8:2::1/64")
    far = beyond.host("203.0.113.9/24", "2001:db8:2::9/64")
    far.ip("route add default via 203.0.113.1", "route add default via 2001:db8:2::1")
    guest.ip("route add default via 192.0.2.254", "route add default via 2001:db8::fe")  # nobody
    before = guest.snapshot()
    entries = [
        {"address": "198.51.100.7/24", "gateway": "198.51.100.1"},
        {"address": "198.18.0.7", "gateway": "198.51.100.1", "kind": "ephemeral"},
        {"address": "2001:db8:1::7/64", "gateway": "fe80::1"},
        {"address": "2001:db8:1::8/64", "gateway": "2001:db8:1::1"},
    ]

    assert set(states(guest.reconcile(listed(*entries))).values()) == {"attached"}
    assert all(far.reaches(entry["address"].partition("/")[0]) for entry in entries)
    assert guest.source_towards("203.0.113.9") == "192.0.2.50"
    assert guest.source_towards("2001:db8:2::9") == "2001:db8::50"
    assert guest.source_towards("2001:db8:1::1") == "2001:db8:1::7"
    assert guest.reconcile(listed(*entries)).actions == ()

    del entries[0]["gateway"]
    assert actions(guest.reconcile(listed(*entries))) == [("restore", "198.51.100.7/24")]
    assert far.misses("198.51.100.7")
    guest.reconcile("")
    assert guest.snapshot() == before


def test_a_step_that_the_kernel_refuses_undoes_the_others(guest, peer):
    before = guest.snapshot()
    bad = {"address": V6, "gateway": "2001:db8::50"}  # the guest itself
    outcome = guest.reconcile(listed(bad, V4))
    assert states(outcome) == {V6: "blocked", V4: "attached"}
    assert "cannot add the route through 2001:db8::50" in outcome.problems[0].message
    assert peer.misses("2001:db8::77")
    guest.reconcile("")
    assert guest.snapshot() == before


def test_an_edit_that_the_kernel_refuses_leaves_the_address_attached(guest, peer):
    guest.reconcile(listed(V6))
    outcome = guest.reconcile(listed({"address": V6, "gateway": "2001:db8::50"}))
    assert states(outcome) == {V6: "blocked"}
    assert peer.reaches("2001:db8::77")


def test_a_new_prefix_or_interface_moves_the_address_in_one_pass(switch, guest):
    switch.plug(guest, "eth1", "198.51.100.50/24")
    guest.reconcile(BOTH)
    moved = {"address": V6, "mac": guest.link("eth1")["address"].upper()}
    outcome = guest.reconcile(listed("192.0.2.77/32", moved))
    assert states(outcome) == {"192.0.2.77/32": "attached", V6: "attached"}
    assert guest.addresses() == ["192.0.2.50/24", "192.0.2.77/32", "2001:db8::50/64"]
    assert guest.addresses("eth1") == ["198.51.100.50/24", V6]
    assert guest.reconcile(listed("192.0.2.77/32", moved)).actions == ()


def test_32_addresses_attach_and_a_list_of_33_is_refused_whole(guest):
    addresses = [f"192.0.2.{100 + n}/24" for n in range(33)]
    assert list(states(guest.reconcile(listed(*addresses[:32]))).values()) == ["attached"] * 32
    attached = guest.snapshot()
    for _ in ("the agent that saw the good list", "a new one"):
        outcome = guest.reconcile(listed(*addresses[1:], V4))
        assert "limit of 32" in outcome.problems[0].message
        assert states(outcome) == dict.fromkeys(addresses[:32], "attached")
        assert guest.snapshot() == attached
        guest.forget()


def test_local_addresses_are_attached_before_metadata_has_been_read(guest):
    guest.forget(addresses=(Entry("config.toml", {"address": V4}),))
    assert states(guest.reconcile(None)) == {V4: "attached"}


def test_nothing_happens_until_addresses_are_enabled(guest):
    guest.reconcile(listed(V4))
    before = guest.snapshot()
    guest.forget(addresses_enabled=False)
    assert guest.reconcile(listed(V6)).statuses == ()
    assert guest.snapshot() == before


def test_a_guest_without_ipv6_says_so(guest):
    guest.sysctl("ipv6/conf/eth0/disable_ipv6", 1)
    outcome = guest.reconcile(BOTH)
    assert states(outcome) == {V4: "attached", V6: "blocked"}
    assert outcome.statuses[1]["reason"] == "IPv6 is off on eth0"


def test_a_kernel_that_would_drop_the_mark_gets_no_address(guest, monkeypatch):
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "", "4.15.0-213", "", "")))
    assert "4.18 or later" in guest.reconcile(listed(V4)).statuses[0]["reason"]
    assert V4 not in guest.addresses()


@pytest.mark.parametrize("method", ["preview", "reconcile"])
def test_without_root_a_preview_works_and_a_pass_says_what_it_lacks(guest, method):
    guest.reconcile(listed(V4))
    before = guest.snapshot()
    program = f"""
import json, os, sys
from guestinit.addresses.reconciler import Addresses
from guestinit.config import Config
addresses = Addresses(Config(addresses_enabled=True), "netlink")
outcome = addresses.{method}({listed(V4, V6)!r}, None, ())
assert "pyroute2" not in sys.modules
print(json.dumps([outcome.statuses, outcome.actions]))
"""
    # It may read any file, since the interpreter may be in root's home.
    reading = [f"--{kind}-caps=+dac_read_search" for kind in ("inh", "ambient")]
    command = ["setpriv", "--reuid=65534", *reading, sys.executable, "-c", program]
    with guest.entered():
        (kept, new), planned = json.loads(subprocess.check_output(command))
    assert kept["state"] == "attached"
    if method == "preview":
        assert planned == [{"action": "attach", "address": V6, "interface": "eth0"}]
    else:
        assert "not permitted" in new["reason"]
    assert guest.snapshot() == before


def test_an_address_waits_for_its_interface(switch):
    guest = Host(switch.cleanup)
    wanted = listed({"address": V4, "interface": "eth0"})
    assert "no network interface named eth0" in guest.reconcile(wanted).statuses[0]["reason"]
    switch.plug(guest, "eth0")
    assert states(guest.reconcile(wanted)) == {V4: "attached"}
