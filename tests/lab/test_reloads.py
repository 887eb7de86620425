"""The firewall is flushed or reloaded under a redirect, while a stranger has the old address."""

import time

import pytest

from tests.lab.servers import LEASE
from tests.lab.strangers import assert_unvisited, stranger_for
from tests.lab.versions import REAL_LEASE

FLUSH = "nft flush ruleset"
BY_INTERFACE = (
    "table inet admin { chain output { type filter hook output priority 0; policy drop; "
    "oifname { lo, eth0 } accept; }; }"
)
KERNEL_RETRIES = 3.5  # seconds, in which it connects again


def moved_away_from_strangers(lab, scenario, kinds, lease=LEASE):
    """A volume for each (options, subnet), redirected. Returns the strangers."""
    lab.configure('strategy = "redirect"')
    for number, (options, subnet) in enumerate(kinds):
        server = lab.server(subnet=subnet)
        server.set_up(lease)
        scenario.add(f"v{number}", options, server.export(), named=True)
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
        assert_unvisited(stranger)


@pytest.mark.core
def test_a_flush_costs_a_pause_with_the_daemon_and_a_wait_without_it(lab, scenario):
    kinds = [("vers=4.2", "main"), ("vers=3", "main"), ("vers=4.1,noresvport", "ipv6")]
    # An emulated daemon can take longer to start than the lab's lease lasts.
    strangers = moved_away_from_strangers(lab, scenario, kinds, REAL_LEASE)
    disturb(lab, scenario, FLUSH)
    assert "the firewall lost" in lab.daemon.log()
    assert [scenario.status(volume)["moves"] for volume in scenario.volumes] == [1] * 3

    for end in (lab.daemon.stop, lab.daemon.kill):
        end()
        lab.run(FLUSH)
        # At both ends. Linux 6.12's server would call back on a connection whose end it has missed,
        # and so revoke a delegation, from a stock mount too.
        for volume in scenario.volumes:
            volume.server.run("ss -K sport = :2049")
        lab.run("ss -K dport = :2049")
        time.sleep(KERNEL_RETRIES)
        disturb(lab, scenario, "systemctl start --job-mode=ignore-dependencies guestinit")
    assert "/mnt/v0 reaches" in lab.daemon.log()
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


def test_debians_nftables_service_is_reloaded_restarted_and_stopped(lab, scenario):
    lab.run("systemctl start nftables")
    strangers = moved_away_from_strangers(lab, scenario, [("vers=4.2", "main")])
    for verb in ("reload", "restart", "stop"):
        disturb(lab, scenario, f"systemctl {verb} nftables")
    assert_only_ours_was_written(scenario, strangers)


@pytest.mark.slow
@pytest.mark.parametrize(
    "commands",
    [
        ["ufw --force enable", "ufw reload", "systemctl restart ufw", "ufw disable"],
        [
            "systemctl start firewalld",
            "firewall-cmd --reload",
            "firewall-cmd --complete-reload",
            "systemctl restart firewalld",
            "systemctl stop firewalld",
        ],
    ],
    ids=["ufw", "firewalld"],
)
def test_another_firewall_is_started_reloaded_and_stopped(lab, scenario, commands):
    if not lab.exists("/usr/sbin/ufw"):
        pytest.skip("only Debian 12's image has these")
    lab.spoiled = True
    kinds = [("vers=4.2", "main"), ("vers=3", "main")]
    strangers = moved_away_from_strangers(lab, scenario, kinds, REAL_LEASE)
    for command in commands:
        lab.run(command, timeout=180)
        lab.run("ss -K dport = :2049")  # so that a new connection must pass the new rules
        for volume in scenario.volumes:
            scenario.arrived(volume)
    assert_only_ours_was_written(scenario, strangers)


def test_a_fence_before_a_stranger_stays_closed_while_the_daemon_cannot_mend_it(lab, scenario):
    volume = scenario.add(options="vers=4.2")
    scenario.start()
    home, stranger = volume.server.address, stranger_for(lab, [volume])
    volume.server.remove_address()
    stranger.server.move(home)
    lab.wait_for(volume.name, "stale")
    lab.wait_until(lambda: home in lab.run("ip route show table all proto kernel").stdout)

    lab.run(f"systemctl kill -s STOP guestinit; {FLUSH}; ss -K dport = :2049")
    time.sleep(KERNEL_RETRIES)
    lab.run("systemctl kill -s CONT guestinit")
    stranger.server.move()
    volume.server.move(home)
    scenario.arrived(volume)
    assert "192.0.0.8" not in lab.run("ip route show table all").stdout
    assert_only_ours_was_written(scenario, [stranger])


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
