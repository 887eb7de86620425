"""Native zones, against a stand-in for ipadm, and LX zones."""

import json
import os
import subprocess
import sys

import pytest

from guestinit.addresses.reconciler import Addresses, Outcome
from guestinit.config import Config
from tests.addresses.namespaces import actions, listed, states
from tests.standins.ipadm import Zone

V4, V6 = "192.0.2.77/24", "2001:db8::77/64"
ON = Config(addresses_enabled=True)


@pytest.fixture
def zone(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    made = Zone(tmp_path)
    made.add("net0/_a", "192.0.2.50/24")
    made.add("net0/?", "fe80::8:20ff:fe5a:1001/10")
    made.add("net0/lease", "?")
    return made


def reconcile(text, nics=None, servers=()):
    """Always as a new agent, which has only the kernel to go by."""
    return Addresses(ON, "ipadm").reconcile(text, nics, servers)


def test_a_zone_attaches_and_detaches_only_its_own_addresses(zone):
    zone.add("net0/admin", "192.0.2.88/24")
    before = zone["objects"]
    wanted = listed(V4, {"address": V6, "kind": "ephemeral"}, "192.0.2.88/24")

    assert states(reconcile(wanted)) == {V4: "attached", V6: "attached", "192.0.2.88/24": "blocked"}
    assert zone["objects"] == {
        **before,
        "net0/guestinit0": {"addr": V4, "state": "ok", "temporary": True, "deprecated": "on"},
        "net0/guestinit1e": {"addr": V6, "state": "ok", "temporary": True},
    }
    zone["calls"] = []
    assert reconcile(wanted).actions == ()
    assert zone["calls"] == ["show-if", "show-addr"]

    assert actions(reconcile("")) == [("detach", V4), ("detach", V6)]
    assert zone["objects"] == before


def test_a_mac_is_found_through_sdc_nics(zone):
    zone["links"] = {**zone["links"], "net1": "ok"}
    nics = json.dumps([{"interface": "net1", "mac": "2:8:20:5a:10:2", "allow_ip_spoofing": True}])
    outcome = reconcile(listed({"address": V4, "mac": "02:08:20:5a:10:02"}), nics)
    assert (outcome.statuses[0]["interface"], outcome.problems) == ("net1", ())


@pytest.mark.parametrize(
    ("fault", "value", "reason"),
    [
        ("elsewhere", ["192.0.2.77"], "another host is using it"),
        ("allowed", [], "Permission denied"),
        ("fail", "set-addrprop", "ipmgmtd"),
        ("fail", "up-addr", "ipmgmtd"),
        ("fail", "show-addr", "ipmgmtd"),
    ],
)
def test_a_failure_at_any_step_leaves_nothing(zone, fault, value, reason):
    before = zone["objects"]
    zone[fault] = value
    outcome = reconcile(listed(V4))
    assert states(outcome) == {V4: "blocked"}
    assert reason in outcome.statuses[0]["reason"]
    assert outcome.retry
    assert zone["objects"] == before


def test_an_address_that_a_kill_left_down_is_finished_or_undone(zone):
    zone.add("net0/guestinit0", V4, "down")
    zone.add("net0/guestinit1", V6, "down")
    assert states(reconcile(listed(V4, {}))) == {V4: "attached"}
    assert "net0/guestinit1" not in zone["objects"]


def test_an_address_stays_while_a_mount_is_connected_from_it(zone):
    zone.add("net0/guestinit0", V4)
    zone["connections"] = [("192.0.2.77.1022", "127.0.0.9.2049", "ESTABLISHED")]
    outcome = reconcile("", servers=["127.0.0.9"])
    assert (states(outcome), outcome.leaving) == ({V4: "detaching"}, {"127.0.0.9"})
    zone["connections"] = [("192.0.2.77.1022", "127.0.0.9.2049", "TIME_WAIT")]
    assert actions(reconcile("", servers=["127.0.0.9"])) == [("detach", V4)]


def test_a_gateway_is_reported_as_unused(zone):
    outcome = reconcile(listed({"address": V4, "gateway": "192.0.2.1"}))
    assert states(outcome) == {V4: "attached"}
    assert "gateway 192.0.2.1 is not used" in outcome.problems[0].message


def test_lx_says_that_the_platform_does_not_allow_it():
    addresses = Addresses(ON, "none")
    outcome = addresses.reconcile(listed(V4), None, ())
    assert (states(outcome), outcome.retry) == ({V4: "blocked"}, None)
    assert "does not let an LX zone" in outcome.statuses[0]["reason"]
    assert addresses.reconcile("", None, ()) == Outcome()


def test_a_zone_imports_nothing_of_linux():
    program = "import sys, guestinit.addresses.ipadm; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert [name for name in modules if "linux" in name or "pyroute2" in name] == []
