"""What becomes of a lock when its server restarts. The long outage is in test_moves.py."""

import pytest

from tests.lab.servers import GRACE


def test_a_server_that_restarts_as_it_moves_gives_its_locks_back(lab, scenario):
    """F3 too: it is announced before it serves."""
    volumes = scenario.add("v3", "vers=3"), scenario.add("v4", "vers=4.1")
    scenario.start()
    for volume in volumes:
        volume.server.remove_address()
        volume.server.stop()
        assert volume.export.locks("records") == []
        scenario.move(volume)
    for volume in volumes:
        lab.wait_until(
            lambda v=volume: "nothing serves NFS" in lab.wait_for(v.name, "unreachable")["reason"]
        )

    for volume in volumes:
        volume.server.start()
        lab.daemon.refresh()
    for volume in volumes:
        scenario.arrived(volume, timeout=GRACE + 60)
        lab.wait_until(lambda v=volume: v.export.locks("records"))

    assert "version 3 locks are being reclaimed" in lab.daemon.log()
    scenario.verify()
    lab.wait_until(lambda: all(volume.export.rival_can_lock("records") for volume in volumes))


@pytest.mark.parametrize("flavour", ["default", "ganesha"])
def test_writers_and_their_locks_outlast_a_move_by_reboot_and_a_reboot_there(
    lab, scenario, flavour
):
    """The second time, the server's notice comes from an address that statd does not know."""
    server = lab.server(flavour)
    volumes = [
        scenario.add(f"v{version}", f"vers={version}", server.export(f"/exports/{version}"), True)
        for version in ("3", "4.0", "4.2")
    ]
    scenario.start()

    for move in (True, False):
        server.restart(move=move, new_fsid=flavour == "ganesha")
        for volume in volumes:
            scenario.announce(volume, server.address)
        for volume in volumes:
            scenario.arrived(volume, timeout=GRACE + 60)
            lab.wait_until(lambda v=volume: v.export.locks("records"), f"{volume.name}'s lock")

    assert "stale" not in lab.daemon.log() and "blocked" not in lab.daemon.log()
    scenario.verify()
    lab.wait_until(lambda: all(volume.export.rival_can_lock("records") for volume in volumes))
