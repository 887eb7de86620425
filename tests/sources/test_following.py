"""Whether any source would tell of a volume's move, and what to set if none would."""

import time

import pytest

from guestinit.config import Entry
from guestinit.sources.gather import Caller
from tests.sources.rig import addresses, listing, until

VM = "a27c64e1-0d93-4c5f-b8a6-3e9f1720d4cb"
HERE, PATH = "192.0.2.10", f"/zones/{VM}/data"
RIGHT, WRONG = "inst.acme.fabric.test", "inst.acme.public.test"


@pytest.fixture
def lack(rig):
    (rig.folder / "hosts").write_text(f"{HERE} {VM}.{RIGHT} nas.test\n192.0.2.99 old.test\n")

    def lack(nfsvolume, key="sdc:volumes", domain="local"):
        rig.host.values = {key: listing(nfsvolume), "sdc:dns_domain": domain}
        sources = rig.look()
        return " / ".join(sources.cannot_follow(sources.wanted().volumes[0], HERE) or ())

    return lack


@pytest.mark.parametrize(
    ("nfsvolume", "key", "domain"),
    [
        (f"{HERE}:{PATH}", "sdc:volumes", RIGHT),
        (f"{HERE}:{PATH}", "guestinit:volumes", RIGHT),
        (f"{HERE}:/exports/data", "guestinit:volumes", "local"),
        (f"nas.test:{PATH}", "guestinit:volumes", WRONG),
    ],
)
def test_one_live_source_is_enough(lack, nfsvolume, key, domain):
    assert lack(nfsvolume, key, domain) == ""


@pytest.mark.parametrize(
    ("nfsvolume", "key", "domain", "cause", "fix"),
    [
        (f"{HERE}:{PATH}", "sdc:volumes", WRONG, f"{VM}.{WRONG}", "set cns_zone"),
        (f"{HERE}:{PATH}", "guestinit:volumes", WRONG, f"{VM}.{WRONG}", "set cns_zone"),
        (f"{HERE}:{PATH}", "sdc:volumes", "local", "CNS zone is unknown", "set cns_zone"),
        (f"{HERE}:/exports/data", "sdc:volumes", RIGHT, "never updates", "[cloudapi]"),
        ("old.test:/data", "guestinit:volumes", "local", "gives 192.0.2.99", "correct old.test"),
    ],
)
def test_otherwise_the_cause_and_the_setting_are_named(lack, nfsvolume, key, domain, cause, fix):
    said, advice = lack(nfsvolume, key, domain).split(" / ")
    assert cause in said and fix in advice


def test_the_advice_works(rig, lack):
    rig.configure("dns", cns_zone=RIGHT)
    assert lack(f"{HERE}:{PATH}", domain=WRONG) == ""


def test_on_stale_comes_from_the_volume_then_the_setting_and_never_from_metadata(rig):
    rig.host.values["sdc:volumes"] = listing().replace("{", '{"on_stale": "remount", ')
    own = {"name": "own", "nfsvolume": "a:/b", "mountpoint": "/mnt/own", "on_stale": " Report "}
    rig.configure(volumes=(Entry("config", own),))
    for setting in (None, "remount"):
        rig.configure(on_stale=setting)
        assert [volume.on_stale for volume in rig.look().wanted().volumes] == [setting, "report"]


def test_a_doubt_has_its_name_looked_up_and_spares_the_metadata(rig):
    rig.host.values = {"sdc:volumes": listing("nas.test:/data")}
    (rig.folder / "hosts").write_text(f"{HERE} nas.test\n")
    sources = rig.look(Caller.DAEMON)
    (rig.folder / "hosts").write_text("192.0.2.11 nas.test\n")
    doubts, lookups = {"data": time.monotonic()}, sources.report().sources["dns"].fetches
    until(
        lambda: sources.poll({}, doubts) and sources.report().sources["dns"].fetches > lookups + 4
    )
    assert (addresses(sources), rig.fetches) == (["192.0.2.11"], 1)
