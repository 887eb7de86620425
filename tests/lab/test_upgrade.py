"""The checkout takes over from release 0.2.0, under mounts that the release has moved."""

import subprocess
import time

import pytest

from tests.bench import against
from tests.lab import payload
from tests.lab.image import ensure_image
from tests.lab.strangers import assert_unvisited, stranger_for

RELEASE = "de17204"


@pytest.fixture
def released(lab):
    """Its code covers the checkout's, until the function that this gives is called."""
    if subprocess.run(["git", "-C", payload.CHECKOUT, "cat-file", "-e", RELEASE]).returncode:
        pytest.skip("this clone lacks the release's commit")
    against.cover_the_checkout(lab, against.pack(RELEASE, ensure_image()))
    return lambda: lab.run(["umount", *(f"/opt/lab/{path}" for path in against.PATHS)])


def test_a_repointed_and_a_redirected_mount_stay_whole(lab, scenario, released):
    volumes = [scenario.add(f"v{n}", f"vers={n}", named=True) for n in ("4.0", "4.2")]
    scenario.start()
    home, stranger = volumes[1].server.address, stranger_for(lab, volumes[1:])

    def move():
        for volume in volumes:
            scenario.move(volume)
        for volume in volumes:
            scenario.arrived(volume)

    move()
    assert "lost_locks" not in scenario.status(volumes[0]), "this is not the release"
    events = lab.events()
    lab.daemon.stop()
    released()
    lab.daemon.start()
    assert lab.daemon.refresh()["health"] == "ok"
    assert lab.events() == events

    stranger.server.move(home)
    lab.daemon.stop()
    lab.run("nft flush ruleset; ss -K dport = :2049")
    time.sleep(4)
    lab.daemon.start()
    move()
    scenario.verify()
    assert_unvisited(stranger)
