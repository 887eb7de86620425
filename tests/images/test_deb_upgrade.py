"""The deb of release 0.2.0 is upgraded to the checkout's, with files open and a lock held."""

import shutil

import pytest

from tests.images.built import DEB, RELEASED_DEB
from tests.images.second_disk import lab_with_disk, volume

pytestmark = pytest.mark.timeout(0)  # see test_kvm_image.py


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    (folder / "files").mkdir()
    for deb in (DEB, RELEASED_DEB):
        shutil.copy(deb, folder / "files")
    with lab_with_disk(folder) as lab:
        yield lab


@pytest.mark.parametrize("strategy", ["repoint", "redirect"])
def test_it_is_upgraded_under_a_mount_that_it_moved(guest, strategy):
    export, mountpoint = guest.server().export(), f"/mnt/{strategy}"

    def move():
        address = export.server.move()
        guest.publish(volume(export, strategy))
        guest.wait_for(strategy, address=address, timeout=120)
        writer.wait_for_progress()

    guest.publish(volume(export, strategy))
    guest.configure(f'strategy = "{strategy}"', name="conf.d/strategy.toml")
    guest.run(f"dpkg --install /built/{RELEASED_DEB.name}", timeout=240)
    guest.wait_for(strategy)
    writer = guest.writer(mountpoint, pause=0.5)
    move()
    assert "lost_locks" not in guest.run("guestinit status --json", check=False).stdout
    first, events = guest.daemon.pid(), guest.events()

    guest.run(f"dpkg --install /built/{DEB.name}", timeout=240)
    assert "lost_locks" in guest.run("guestinit status --json", check=False).stdout
    assert guest.daemon.pid() not in (None, first)
    guest.daemon.refresh()
    guest.wait_for(strategy, address=export.server.address)
    assert guest.events()[: len(events)] == events
    move()

    assert not export.rival_can_lock("records")
    writer.verify(export)
    guest.run(f"dpkg --purge guestinit; umount {mountpoint}; rm -rf /etc/guestinit", timeout=240)
