"""Volumes that change network."""

import time

import pytest

from tests.lab.versions import REAL_LEASE


@pytest.mark.slow
def test_a_volume_changes_network_under_a_writer_and_the_old_one_goes(lab, scenario):
    lab.dns.set_ttl(5)
    lab.network.add_second()
    volumes = [
        scenario.add(f"v{version}", f"vers={version}", lab.server(subnet="second").export(), True)
        for version in "34"
    ]
    scenario.start()

    for volume in volumes:
        scenario.announce(volume, volume.server.address, volume.server.add_address())
    assert lab.daemon.refresh()["health"] == "ok"
    assert "moved" not in lab.daemon.log()
    for volume in volumes:
        scenario.announce(volume, volume.server.address)
    for volume in volumes:
        scenario.arrived(volume)
    lab.network.remove_second()

    for volume in volumes:
        volume.writer.wait_for_progress()
    assert "does not answer" not in lab.daemon.log()
    scenario.verify()


def test_a_network_that_arrives_brings_its_volumes_without_a_fetch(lab, scenario):
    lab.configure("[metadata]\nburst = 1\nrefill = 3600\n")
    moved = scenario.add("moved", named=True)
    late = scenario.add("late", export=lab.server(subnet="second").export())
    lab.daemon.start()
    lab.wait_for("moved")
    scenario.write(moved)
    scenario.move(moved, subnet="second")
    for volume, state in ((late, "waiting"), (moved, "unreachable")):
        missing = f"{volume.server.address}: no route"
        lab.wait_until(lambda v=volume, s=state, m=missing: m in lab.wait_for(v.name, s)["reason"])
    asked = len(lab.metadata.requests)

    lab.network.add_second()

    scenario.arrived(late), scenario.arrived(moved)
    assert len(lab.metadata.requests) == asked
    scenario.verify(moved)


def test_a_volume_moves_off_a_floating_address_that_is_leaving(lab, scenario):
    lab.run("ip address delete 198.51.100.2/24 dev eth0")
    lab.configure("[addresses]\nenabled = true\n")
    lab.metadata.values["guestinit:addresses"] = '[{"address": "198.51.100.7/24"}]'
    volume = scenario.add(export=lab.server(subnet="other").export(), named=True)
    scenario.start()
    scenario.announce(volume, volume.server.address, volume.server.add_address())

    lab.metadata.values["guestinit:addresses"] = "[]"
    lab.daemon.refresh()

    scenario.arrived(volume)
    lab.wait_until(lambda: lab.daemon.published()["addresses"] == [])
    assert "198.51.100.7" not in lab.run("ip address").stdout
    assert "does not answer" not in lab.daemon.log()
    volume.writer.wait_for_progress()
    scenario.verify()


@pytest.mark.slow
def test_a_long_link_is_healthy(lab, scenario):
    """600 ms each way, all of it spent on the way there."""
    server = lab.server()
    server.set_up(REAL_LEASE)
    volume = scenario.add(options="vers=4.2", export=server.export())
    server.stall(delay=1.2)
    scenario.publish()
    lab.daemon.start()
    lab.wait_for(volume.name, timeout=180)
    before = lab.events()
    volume.writer = lab.writer(volume.mountpoint)
    time.sleep(30)
    assert lab.events() == before
    assert (scenario.status(volume)["state"], lab.daemon.refresh()["health"]) == ("mounted", "ok")
    volume.server.wake()
    scenario.verify()
