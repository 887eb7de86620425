"""The guest's own firewall is named as the cause when it is, and only then."""

import json
import shutil
import subprocess

import pytest

from tests.isolation import ISOLATED

OURS = "this guest's own firewall blocks it"


def behind(rules, rules_in=""):
    """For `under`: a loopback with these rules for what the guest sends, and for what arrives."""
    chains = "".join(
        f"chain {hook} {{ type filter hook {hook} priority 0; {listed}; }}; "
        for hook, listed in (("output", rules), ("input", rules_in or "accept"))
    )
    script = 'ip link set lo up && nft "$0" && exec "$@"'
    return ["sh", "-c", script, f"table inet theirs {{ {chains} }}"]


@pytest.fixture
def told(guest):
    def told(address, under):
        if (
            not shutil.which("nft")
            or subprocess.run([*ISOLATED, *under, "true"], capture_output=True).returncode
        ):
            pytest.skip("needs nftables in a namespace")
        guest.publish(guest.volume("data", f"[{address}]" if ":" in address else address))
        # As the status has it, which on a host with no NFS client would only say that.
        volume = json.loads(guest.run("explain data --json", 3, under).stdout)["volume"]
        return volume, json.loads(guest.run(f"check data {address} --json", 3, under).stdout)

    return told


@pytest.mark.parametrize(
    ("address", "rule"),
    [
        ("127.0.0.2", "ip daddr 127.0.0.2 drop"),
        ("127.0.0.2", "tcp dport 2049 reject"),
        ("::1", "tcp dport 2049 drop"),
    ],
)
def test_status_and_check_name_it_alike(told, address, rule):
    volume, check = told(address, behind(rule))
    assert (check["cause"], check["reason"]) == ("filtered-port", OURS)
    assert volume["reason"] == f"{address}: {OURS}" and "firewall" in volume["next"]


def test_one_that_lets_only_nfs_out_is_not_blamed_for_a_dead_server(told):
    volume, check = told("127.0.0.2", behind("tcp dport { 111, 2049 } accept; drop", "drop"))
    assert check["cause"] == "no-answer"
    assert volume["reason"] == "127.0.0.2: it does not answer"
