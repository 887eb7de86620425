"""The KVM image, from its own boot loader to its own shutdown."""

import shutil

import pytest

from tests.images.instance import UEFI, Instance, copy_disk, new_disk
from tests.images.site import Site
from tests.lab.machine import host_lock
from tests.lab.writer import Writer

# Every step has a deadline of its own, and the wait for the lab's lock must have none.
pytestmark = pytest.mark.timeout(0)
IDENTITY = ["/etc/hostname", "/etc/machine-id", "/etc/ssh/ssh_host_ed25519_key.pub"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kvm")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def site(folder):
    with Site(folder) as site, host_lock():
        yield site


def mounted_from(guest):
    """Each NFS mount's address, as the kernel has it."""
    return {
        path: dict(option.partition("=")[::2] for option in options.split(","))["addr"]
        for path, kind, options in guest.mount_table()
        if kind in ("nfs", "nfs4")
    }


def test_it_boots_mounts_follows_reboots_and_shuts_down(site, folder):
    disk = new_disk(folder / "follows.raw")
    with Instance(site, disk, 1) as guest:
        guest.publish()
        guest.boot()
        assert guest.failed_units() == []
        assert guest.read("/etc/hostname") == "guest1\n"
        assert "nameserver 192.0.2.1" in guest.read("/etc/resolv.conf")
        assert int(guest.run("findmnt -bno SIZE /").stdout) > 4 << 30
        guest.daemon.wait_for("data", address=site.address)

        writer = Writer(guest, "/mnt/data")
        site.move()
        guest.publish()
        guest.daemon.wait_for("data", address=site.address, timeout=120)
        writer.wait_for_progress()
        writer.verify(site.export("data"))

        guest.shut_down()
        site.move()
        guest.publish()
        guest.boot()
        guest.daemon.wait_for("data", address=site.address)
        assert guest.read_bytes("/mnt/data/records") == site.export("data").read_bytes("records")

        site.vanish()
        try:
            guest.shut_down()
        finally:
            site.move()


@pytest.fixture(scope="module")
def captured(site, folder):
    """The disk of a running guest with its volume mounted, and what identified that guest."""
    disk = new_disk(folder / "running.raw")
    with Instance(site, disk, 1) as guest:
        guest.publish()
        guest.boot()
        guest.daemon.wait_for("data")
        identity = [guest.read(path) for path in IDENTITY]
        assert site.address in guest.run("cat /var/lib/guestinit/*.json").stdout
        guest.run("fsfreeze --freeze /")
        return copy_disk(disk, folder / "captured.raw"), identity


def test_a_captured_disk_uses_nothing_of_its_first_guest(site, folder, captured):
    disk = copy_disk(captured[0], folder / "clone.raw")
    with Instance(site, disk, 2, UEFI) as clone:
        # So a remembered list would count, and its server is there to be mounted.
        clone.metadata.refused = ("guestinit:", "sdc:volumes")
        clone.boot()
        assert clone.exists("/sys/firmware/efi")
        assert not {clone.read(path) for path in IDENTITY} & set(captured[1])
        assert clone.read("/root/.ssh/authorized_keys").count("ssh-ed25519") == 1
        assert "192.0.2.11/" not in clone.run("ip address").stdout
        assert mounted_from(clone) == {}
        assert clone.daemon.published()["volumes"] == []
        assert site.address not in clone.run("guestinit events --json").stdout

        # The first guest would have refused this, as another volume under the same name.
        site.export("other").folder.joinpath("mark").write_text("other")
        clone.metadata.refused = ()
        clone.publish("other")
        clone.daemon.refresh()
        clone.daemon.wait_for("data", timeout=120)
        assert clone.read("/mnt/data/mark") == "other"


def test_it_boots_with_metadata_silent(site, folder, captured):
    disk = copy_disk(captured[0], folder / "silent.raw")
    with Instance(site, disk, 1) as guest:
        guest.metadata.silent = True
        guest.boot()
        assert guest.failed_units() == ["cloud-init-local.service"]
        guest.daemon.wait_for("data")
        assert mounted_from(guest) == {"/mnt/data": site.address}
