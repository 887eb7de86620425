"""The firewall is flushed or reloaded under a redirect, while a stranger has the old address."""

import time

import pytest

from tests.lab.strangers import assert_unvisited, stranger_for

FLUSH = "nft flush ruleset"
BY_INTERFACE = (
    "table inet admin { chain output { type filter hook output priority 0; policy drop; "
    "oifname { lo, eth0 } accept; }; }"
)
KERNEL_RETRIES = 5  # seconds


def moved_away_from_strangers(lab, scenario, kinds):
    """A volume for each (options, subnet), redirected. Returns the strangers."""
    lab.configure('strategy = "redirect"')
    for number, (options, subnet) in enumerate(kinds):
        scenario.add(f"v{number}", options, lab.server(subnet=subnet).export(), named=True)
    scenario.start()
    homes = [volume.server.address for volume in scenario.volumes]
    strangers = [stranger_for(lab, [volume]) for volume in scenario.volumes]
    for volume, (_, subnet) in zip(scenario.volumes, kinds):
        scenario.move(volume, subnet=subnet)
    for volume, stranger, home in zip(scenario.volumes, strangers, homes):
        scenario.arrived(volume)
        stranger.server.move(home)
    return strangers


def restorations(lab):
    return lab.daemon.log().count(": restored: ")


def disturb(lab, scenario, command):
    before = restorations(lab)
    lab.run(command)
    lab.wait_until(lambda: restorations(lab) >= before + len(scenario.volumes), timeout=20)
    for volume in scenario.volumes:
        scenario.arrived(volume)


def assert_only_ours_was_written(scenario, strangers):
    scenario.verify()
    for stranger in strangers:
        # The portmapper's calls and the lock manager's are held back too, but not counted.
        assert_unvisited(stranger)


@pytest.mark.core
def test_a_flush_costs_a_pause_with_the_daemon_and_a_wait_without_it(lab, scenario):
    kinds = [("vers=4.2", "main"), ("vers=3", "main"), ("vers=4.1,noresvport", "ipv6")]
    strangers = moved_away_from_strangers(lab, scenario, kinds)
    disturb(lab, scenario, FLUSH)
    assert "the firewall lost" in lab.daemon.log()
    assert [scenario.status(volume)["moves"] for volume in scenario.volumes] == [1] * 3

    for end in (lab.daemon.stop, lab.daemon.kill):
        end()
        lab.run(f"{FLUSH}; ss -K dport = :2049")
        time.sleep(KERNEL_RETRIES)
        disturb(lab, scenario, "systemctl start guestinit")
    assert_only_ours_was_written(scenario, strangers)


def test_a_saved_ruleset_loads_and_leads_to_no_earlier_address(lab, scenario):
    strangers = moved_away_from_strangers(lab, scenario, [("vers=4.2", "main")])
    (volume,) = scenario.volumes
    lab.run("(echo flush ruleset; nft list ruleset) >/tmp/saved")
    second, another = volume.server.address, stranger_for(lab, [volume])
    scenario.move(volume)
    scenario.arrived(volume)
    another.server.move(second)

    disturb(lab, scenario, "nft -f /tmp/saved")
    assert_only_ours_was_written(scenario, [*strangers, another])

    lab.guestinit("shutdown", check=True)
    lab.guestinit("clean", check=True)
    assert lab.run("nft list ruleset").stdout == ""
    assert "lookup 16" not in lab.run("ip rule").stdout
    assert "192.0.0.8" not in lab.run("ip route show table all; ip neighbour").stdout


def test_a_firewall_that_goes_by_interface_lets_a_redirected_mount_connect_again(lab, scenario):
    lab.run(["nft", BY_INTERFACE])
    strangers = moved_away_from_strangers(lab, scenario, [("vers=4.2", "main")])
    disturb(lab, scenario, f"nft 'flush ruleset; {BY_INTERFACE}'")
    assert_only_ours_was_written(scenario, strangers)


def test_two_servers_swap_addresses(lab, scenario):
    """So each mount is redirected to the other's dead end."""
    volumes = [scenario.add(name, "vers=4.2", named=True) for name in ("one", "two")]
    scenario.start()
    homes = [volume.server.address for volume in volumes]
    for volume in volumes:
        scenario.move(volume)
    for volume in volumes:
        scenario.arrived(volume)
    for volume, address in zip(volumes, reversed(homes)):
        scenario.move(volume, address)
        scenario.arrived(volume)

    disturb(lab, scenario, FLUSH)
    scenario.verify()
