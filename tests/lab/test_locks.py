"""What becomes of a lock when its server moves or restarts. The long outage is in test_moves.py."""

import pytest

from tests.lab.servers import GRACE


@pytest.mark.core
def test_a_server_that_restarts_as_it_moves_gives_its_locks_back(lab, scenario):
    """F3 too: it is announced before it serves."""
    volumes = [scenario.add("v3", "vers=3")]
    if volumes[0].server.remembers_clients:
        volumes.append(scenario.add("v4", "vers=4.1"))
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


@pytest.mark.parametrize("flavour", ["default", pytest.param("ganesha", marks=pytest.mark.slow)])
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
        if move:  # Linux's server forgets a 4.0 client that has done nothing but reclaim
            lab.run("setpriv --reuid 1000 head -c 1 /mnt/v4.0/records")

    assert "stale" not in lab.daemon.log() and "blocked" not in lab.daemon.log()
    assert "stranded" not in lab.daemon.log()
    assert lab.daemon.refresh()["health"] == "ok"
    scenario.verify()


def test_a_second_move_in_one_grace_period_strands_a_version_3_lock_and_says_so(lab, scenario):
    volume = scenario.add(options="vers=3", named=True)
    scenario.start()
    volume.server.grace = 25
    volume.server.restart(move=True)
    scenario.announce(volume, volume.server.address)
    lab.wait_until(lambda: volume.export.locks("records"), "the lock to be reclaimed")

    scenario.arrived(volume, scenario.move(volume, subnet="other"))
    lab.daemon.refresh()
    lab.wait_for("data", stranded_locks=True)
    scenario.verify()


@pytest.mark.parametrize("flavour", ["default", pytest.param("ganesha", marks=pytest.mark.slow)])
def test_a_lock_that_a_move_in_the_grace_period_strands_outlasts_the_next_restart(
    lab, scenario, flavour
):
    volume = scenario.add(options="vers=3", export=lab.server(flavour).export(), named=True)
    scenario.start()
    volume.server.grace = 25
    volume.server.restart(move=True)
    scenario.announce(volume, volume.server.address)
    lab.wait_until(lambda: "has restarted" in lab.daemon.log() and volume.export.locks("records"))

    address = scenario.move(volume, subnet="other")
    scenario.arrived(volume, address)
    lab.wait_for("data", stranded_locks=True)
    lab.daemon.refresh()
    assert f"{address} has restarted" not in lab.daemon.log()

    volume.server.grace = GRACE
    volume.server.restart()
    lab.wait_until(lambda: volume.export.locks("records"), "the lock to be reclaimed again")
    scenario.arrived(volume, address)
    scenario.verify()


@pytest.mark.core
def test_a_version_3_lock_delays_a_planned_move_and_is_freed_after_an_unplanned_one(lab, scenario):
    volume = scenario.add(options="vers=3", named=True)
    elsewhere = scenario.add("elsewhere", "vers=3")
    scenario.start()
    writer, export, old = volume.writer, volume.export, volume.server.address

    scenario.announce(volume, volume.server.add_address())
    lab.daemon.refresh()
    status = lab.wait_for("data", "blocked", address=old, ready=True)
    assert f"would strand a lock: a version 3 lock is held by python3 ({writer.pid})" in str(status)
    scenario.arrived(volume)
    assert lab.daemon.refresh()["health"] == "ok"
    writer.toggle_lock()
    assert export.rival_can_lock("records")
    writer.toggle_lock()

    scenario.move(volume, subnet="other")
    scenario.arrived(volume)
    lab.daemon.kill()
    lab.run("rm -r /run/guestinit /var/lib/guestinit")
    lab.daemon.start()
    lab.wait_until(lambda: f"({writer.pid})" in str(scenario.status(volume)))
    assert (scenario.status(volume)["stranded_locks"], lab.status()["health"]) == (True, "degraded")
    assert not export.rival_can_lock("records")

    writer.toggle_lock()
    lab.wait_for("data", stranded_locks=False)
    assert export.rival_can_lock("records")
    writer.toggle_lock()
    assert lab.daemon.refresh()["health"] == "ok"
    scenario.verify(volume, elsewhere)


def test_nothing_is_freed_under_a_lock_that_was_taken_at_another_of_the_servers_addresses(
    lab, scenario
):
    server = lab.server()
    moving = scenario.add("moving", "vers=3", server.export("/exports/moving"))
    old, kept = server.address, server.add_address()
    staying = scenario.add("staying", "vers=3", server.export("/exports/staying"))
    scenario.start()

    server.remove_address(old)
    scenario.announce(moving, server.add_address())
    scenario.arrived(moving)
    moving.writer.toggle_lock()
    lab.wait_until(lambda: f"({staying.writer.pid})" in str(scenario.status(moving)))
    assert lab.wait_for("staying", address=kept, stranded_locks=False)

    # This one waits for the stranded lock, and must not be left to the kernel's own retry.
    waiter = lab.spawn("exec flock /mnt/moving/records true")
    scenario.verify(staying)
    waiter.wait(timeout=25)
    assert waiter.output() == ""
    moving.writer.toggle_lock()
    scenario.verify(moving)
