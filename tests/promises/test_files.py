"""What the first release stored opens whole. Its own code wrote the files in `format1/`."""

import shutil
from pathlib import Path

import pytest

from guestinit.illumos import vfstab
from guestinit.inputs import settings
from guestinit.linux import machine
from guestinit.linux.repoint.repointer import Repointer
from guestinit.linux.repoint.sunrpc import SWITCHES
from guestinit.model import Identity, Machine, Mount, Question, Verdict, Witness
from guestinit.nfs.proof import judge
from guestinit.plan import Claim
from guestinit.runtime.store import Store
from guestinit.sources import Caller, Sources
from guestinit.sources.budget import Limit
from guestinit.sources.ledger import Ledger
from guestinit.sources.record import Archive
from guestinit.status import published
from guestinit.status.events import Events
from guestinit.volumes.claims import Claims
from guestinit.volumes.identities import Identities
from tests.standins.disk import BY_NUMBER, PATH, Disk, File

GUEST = Machine("guest", "boot")
MOVED = Mount("/mnt/data", PATH, "192.0.2.11", "0:50", first_address="192.0.2.10")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "guest")


@pytest.fixture
def config(folder):
    return settings.load(folder / "config.toml")


def test_configuration_pins_pauses_and_addresses(config):
    assert (config.pins, config.paused) == ({"logs": "192.0.2.13"}, {"data"})
    assert [entry.fields for entry in config.addresses] == [{"address": "198.51.100.7/24"}]
    assert [entry.fields["name"] for entry in config.volumes] == ["logs"]


@pytest.mark.parametrize("boot", ["boot", "a later one"])
def test_cached_lists_and_names(config, boot):
    guest = GUEST._replace(boot=boot)
    sources = Sources(config._replace(pins={}), guest, "unix:/none", lambda: None, Caller.COMMAND)
    wanted = sources.wanted()
    found = {v.name: [c.address for c in sources.candidates(v).found] for v in wanted.volumes}
    assert (found, wanted.complete) == ({"data": ["192.0.2.10"], "logs": ["192.0.2.12"]}, True)
    record = Archive("cloudapi", config, guest).load()
    assert record.answer.values == {"data": f"192.0.2.11 {PATH}"}
    assert (record.attempt is not None) == (boot == "boot")


@pytest.mark.parametrize("source", ["metadata", "dns", "cloudapi"])
def test_budgets(config, source):
    assert Ledger(source, Limit(20, 1e12), config, GUEST).balance() == 17


def test_an_identity_whose_fsid_no_longer_counts(config):
    identities = Identities(config, GUEST)
    notes = identities.identity(Question(MOVED.address, 2049, "data", PATH, (3,), MOVED))
    assert notes == Identity(3, (7, 0), Witness(BY_NUMBER, 2), 1000, (Witness(b"noted", 12),))
    assert identities.directories == {"/mnt/data": True}
    disk = Disk()
    disk.fsid, disk.files["noted"] = (8, 0), File(b"noted", 12, 0, 0)
    disk.files[""].changed = 1000
    assert judge(disk, PATH, None, notes).verdict is Verdict.SAME


def test_a_moved_mount_is_still_ours_and_keeps_its_transports(folder, config):
    claims = Claims(config, GUEST)
    claim = Claim("data", PATH, "rw", ("vers=3",), ("local",), "0:50")
    assert (claims.by_path, claims.stopped) == ({"/mnt/data": claim}, {"data"})

    transport = folder / SWITCHES / "switch-1/xprt-1-tcp"
    transport.mkdir(parents=True)
    (transport / "dstaddr").write_text(MOVED.address)
    (mount,) = Repointer(folder, Store(config.run_dir, GUEST.boot)).group([MOVED])
    assert (mount.group, mount.torn) == ("moved from 192.0.2.10", False)


def test_the_machine_the_status_and_events(folder, config):
    (folder / "proc/sys/kernel/random").mkdir(parents=True)
    (folder / "proc/sys/kernel/random/boot_id").write_text("boot")
    assert machine.identify(folder, config.run_dir) == GUEST
    (volume,) = published.read(config, GUEST)["volumes"]
    assert (volume["address"], volume["moves"]) == (MOVED.address, 1)
    (event,) = Events(config.state_dir, GUEST.identity).read()
    assert (event["kind"], event["stalled"], event["address"]) == ("moved", 1.5, MOVED.address)


def test_a_vfstab_line_that_was_turned_off(folder):
    text = (folder / "vfstab").read_text()
    assert vfstab.disabled_mountpoints(text) == {"/data"}
    assert vfstab.restore(text) == f"192.0.2.10:{PATH} - /data nfs - yes rw\n"
