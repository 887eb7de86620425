"""What a release stored opens whole. Its own code wrote the files in the folder of its name."""

import json
import shutil
import time
from pathlib import Path

import pytest

from guestinit.illumos import vfstab
from guestinit.inputs import settings
from guestinit.linux import machine
from guestinit.linux.firewall.owner import Firewall
from guestinit.linux.locking import Locking
from guestinit.linux.repoint.repointer import Repointer
from guestinit.linux.repoint.sunrpc import SWITCHES
from guestinit.model import Identity, Machine, Mount, Question, Verdict, Witness, former
from guestinit.nfs.proof import Proof
from guestinit.plan.data import Alias, Claim
from guestinit.relay.client import Client
from guestinit.runtime.store import Store
from guestinit.sources.budget import Limit, Purpose
from guestinit.sources.gather import Caller
from guestinit.sources.ledger import Ledger
from guestinit.sources.record import Archive, Lifetime, Record
from guestinit.sources.schedule import Attempt
from guestinit.status import published
from guestinit.status.events import Events
from guestinit.status.journal import Journal
from guestinit.volumes.claims import Claims
from guestinit.volumes.identities import Identities
from tests.sources.rig import LoneSources
from tests.standins.disk import BY_NUMBER, PATH, Disk, File

GUEST = Machine("guest", "boot")
MOVED = Mount("/mnt/data", PATH, "192.0.2.11", "0:50", first_address="192.0.2.10")
since_0_2 = pytest.mark.parametrize("folder", ["0.2.0"], indirect=True)


@pytest.fixture(params=["0.1.0", "0.2.0"])
def folder(tmp_path, request):
    return shutil.copytree(Path(__file__).with_name(f"release-{request.param}"), tmp_path / "guest")


@pytest.fixture
def config(folder):
    return settings.load(folder / "config.toml")


def test_configuration_pins_pauses_and_addresses(config):
    assert (config.pins, config.paused) == ({"logs": "192.0.2.13"}, {"data"})
    assert [entry.fields for entry in config.addresses] == [{"address": "198.51.100.7/24"}]
    assert [entry.fields["name"] for entry in config.volumes] == ["logs"]


@pytest.mark.parametrize("boot", ["boot", "a later one"])
def test_cached_lists_and_names(folder, config, boot):
    guest = GUEST._replace(boot=boot)
    sources = LoneSources(config._replace(pins={}), guest, "unix:/none", Caller.COMMAND)
    wanted = sources.wanted()
    found = {v.name: [c.address for c in sources.candidates(v).found] for v in wanted.volumes}
    named = ["192.0.2.12"] if (folder / "state/names.json").exists() else []  # since 0.2.0
    assert (found, wanted.complete) == ({"data": ["192.0.2.10"], "logs": named}, True)
    record = Archive("cloudapi", config, guest).load()
    assert record.values == {"data": f"192.0.2.11 {PATH}"}
    assert (record.attempt is not None) == (boot == "boot")


@pytest.mark.parametrize("source", ["metadata", "dns", "cloudapi"])
def test_budgets(folder, config, source):
    (folder / f"run/{source}.budget.spare").unlink(missing_ok=True)
    assert Ledger(source, Limit(20, 1e12), config, GUEST).balance() == 17


@since_0_2
def test_a_spare_budget_still_binds(folder, config):
    assert Ledger("cloudapi", Limit(20, 1e12), config, GUEST).balance() == 1


def test_an_identity_whose_fsid_no_longer_counts(config):
    identities = Identities(config, GUEST)
    notes = identities.identity(Question(MOVED.address, 2049, "data", PATH, (3,), MOVED))
    assert notes == Identity(3, (7, 0), Witness(BY_NUMBER, 2), 1000, (Witness(b"noted", 12),))
    assert identities.directories == {"/mnt/data": True}
    disk = Disk()
    disk.fsid, disk.files["noted"] = (8, 0), File(b"noted", 12, 0, 0)
    disk.files[""].changed = 1000
    assert Proof(disk, PATH, None, notes).judge().verdict is Verdict.SAME


def test_a_moved_mount_is_still_ours_and_keeps_its_transports(folder, config):
    claims = Claims(config, GUEST)
    claim = Claim(
        name="data", export=PATH, mode="rw", options=("vers=3",), hidden=("local",), device="0:50"
    )
    assert (claims.by_path, claims.stopped) == ({"/mnt/data": claim}, {"data"})

    transport = folder / SWITCHES / "switch-1/xprt-1-tcp"
    transport.mkdir(parents=True)
    (transport / "dstaddr").write_text(MOVED.address)
    (mount,) = Repointer(folder, Store(config.run_dir, GUEST.boot)).group([MOVED])
    assert (mount.group, mount.route.condition) == ("moved from 192.0.2.10", "whole")


def test_the_machine_the_status_and_events(folder, config):
    (folder / "proc/sys/kernel/random").mkdir(parents=True)
    (folder / "proc/sys/kernel/random/boot_id").write_text("boot")
    assert machine.identify(folder, config.run_dir) == GUEST
    (volume,) = published.read(config, GUEST)["volumes"]
    assert (volume["address"], volume["moves"]) == (MOVED.address, 1)
    (event,) = Events(config.state_dir, GUEST.identity).read(last=1)
    assert (event["kind"], event["stalled"], event["address"]) == ("moved", 1.5, MOVED.address)


def test_a_vfstab_line_that_was_turned_off(folder):
    text = (folder / "vfstab").read_text()
    assert vfstab.disabled_mountpoints(text) == {"/data"}
    assert vfstab.restore(text) == f"192.0.2.10:{PATH} - /data nfs - yes rw\n"


@since_0_2
def test_the_latest_lookup(config):
    record = Record(
        values={"nas.example.test": "dns 192.0.2.12"},
        faults={"gone.example.test": "it timed out"},
        read=frozenset({"key"}),
        lifetimes={"nas.example.test": Lifetime(asked=0.5, expires=30.5)},
    )
    attempt = Attempt(Purpose.RECOVERY, started=2, ended=3, failures=4, retry_after=5, ttl=27.5)
    record = record._replace(attempt=attempt, answered=1, error="it timed out")
    loaded = Archive("names", config, GUEST).load()
    assert loaded == record
    assert loaded.lifetimes["nas.example.test"].expires == 30.5


@since_0_2
def test_a_budget_that_had_to_leave_its_folder(config):
    assert Ledger("cloudapi", Limit(20, 1e12), config, GUEST).balance() == 1


@since_0_2
def test_aliases(config):
    alias = Alias(export="/logs", device="0:51", is_referred=True, trunked_from="192.0.2.14")
    assert Claims(config, GUEST).aliases == {"/mnt/logs": alias}


@since_0_2
def test_a_volume_that_was_replaced(config):
    question = Question(MOVED.address, 2049, former("data"), PATH, (3,))
    assert Identities(config, GUEST).identity(question).fsid == (6, 0)


@since_0_2
def test_where_locks_were_filed(folder, config):
    file = folder / "run/locks.json"
    store = Store(config.run_dir, GUEST.boot)
    locking, before = Locking(folder, store, Firewall(folder, store)), file.read_text()
    file.unlink()
    locking.save()
    assert json.loads(before).items() <= json.loads(file.read_text()).items()
    filed = {(ends.server, ends.guest) for ends in locking._filed_under(MOVED)}
    assert filed == {("192.0.2.10", "192.0.2.2"), ("192.0.2.11", "192.0.2.2")}


@since_0_2
def test_a_pending_move_keeps_its_age(config, monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 12)
    journal = Journal(Store(config.run_dir, GUEST.boot), Events(config.state_dir, GUEST.identity))
    assert journal.waited("data") == 10


@since_0_2
def test_the_whole_status(folder, config, monkeypatch):
    written = json.loads((folder / "run/status.json").read_text())
    monkeypatch.setattr(time, "monotonic", lambda: written["written"])
    status = published.read(config, GUEST)
    assert written.pop("volumes")[0].items() <= status.pop("volumes")[0].items()
    assert status.pop("forwards") == []
    assert status == {key: written[key] for key in written.keys() - {"owner", "pid", "written"}}


@since_0_2
def test_events_that_were_rotated(config):
    events = Events(config.state_dir, GUEST.identity).read()
    assert [event["kind"] for event in events] == ["mounted", "moved"]


@since_0_2
def test_the_table_of_a_relay_that_still_runs(folder):
    table = Client(folder).table()
    entry = table.relays["192.0.2.10"]
    assert (table.pid, entry.target, entry.ports) == (4321, "192.0.2.11", {111, 2049})
