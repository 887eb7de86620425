"""A name's own server, behind a resolver that caches it. Both are dnsmasq."""

import time

import dns.name
import pytest

from guestinit.model import Candidate
from guestinit.sources.dns import authority
from guestinit.sources.gather import Caller
from tests.sources.rig import Dnsmasq, addresses, candidates, listing, settle, until

OLD, NEW = "192.0.2.10", "192.0.2.11"


class Zone:
    def __init__(self, rig, cache, monkeypatch):
        (rig.folder / "zone").mkdir()
        self.server, self.cache, self.rig = Dnsmasq(rig.folder / "zone"), cache, rig
        monkeypatch.setattr(authority, "PORT", self.server.port)
        monkeypatch.setattr(authority, "AUTHORITY_GAP", 0)
        rig.host.values["sdc:volumes"] = listing("nas.site.test:/data")

    def serve(self, *records, is_delegated=True):
        ns = dns.name.from_text("ns.site.test").to_wire().hex()
        own = ["host-record=ns.site.test,127.0.0.1", f"dns-rr=site.test,2,{ns}"]
        self.server.serve(*records, *own * is_delegated)

    def daemon(self, record=f"host-record=nas.site.test,{OLD}", **options):
        self.serve(record, **options)
        self.cache.serve(f"server=/site.test/127.0.0.1#{self.server.port}")
        return self.rig.look(Caller.DAEMON)

    def in_trouble(self, daemon):
        """For three lookups."""
        enough, trouble = self.cache.lookups + 3, {"data": time.monotonic()}
        until(lambda: self.cache.lookups >= enough and not daemon.busy(), daemon, trouble)
        return daemon


@pytest.fixture
def zone(rig, dns, monkeypatch):
    zone = Zone(rig, dns, monkeypatch)
    yield zone
    zone.server.stop()


def test_its_news_is_a_candidate_that_needs_proof_while_the_cache_hides_it(zone):
    daemon = zone.daemon()
    zone.serve(f"host-record=nas.site.test,{NEW}")
    assert addresses(zone.rig.refresh()) == [OLD]  # all is well, so it is not asked
    both = (Candidate(OLD, "dns"), Candidate(NEW, "dns", needs_proof=True))
    superseded = both[0]._replace(live=False), both[1]
    assert candidates(zone.in_trouble(daemon)).found == superseded
    assert candidates(zone.rig.refresh()).found == both

    zone.cache.serve(f"server=/site.test/127.0.0.1#{zone.server.port}")
    daemon.demand()
    assert candidates(settle(daemon)).found == (Candidate(NEW, "dns"),)


@pytest.mark.parametrize("new", [NEW, "2001:db8::1"])
def test_an_alias_is_followed_to_either_family(zone, new):
    daemon = zone.daemon()
    zone.serve("cname=nas.site.test,real.site.test", f"host-record=real.site.test,{new}")
    assert addresses(zone.in_trouble(daemon)) == [OLD, new]


def test_it_can_be_turned_off(zone):
    zone.rig.configure("dns", authoritative=False)
    daemon = zone.daemon()
    zone.serve(f"host-record=nas.site.test,{NEW}")
    assert (addresses(zone.in_trouble(daemon)), zone.server.lookups) == ([OLD], 0)


@pytest.mark.parametrize("fault", ["not found", "not reached"])
def test_without_it_the_resolver_still_serves(zone, fault):
    daemon = zone.daemon(is_delegated=fault != "not found")
    if fault == "not reached":
        authority.PORT = 9
    assert candidates(zone.in_trouble(daemon)).found == (Candidate(OLD, "dns"),)
    assert daemon.report().sources["dns"].error is None


def test_it_is_asked_no_more_often_than_its_gap(zone):
    authority.AUTHORITY_GAP = 3600
    daemon = zone.daemon()
    zone.serve(f"host-record=nas.site.test,{NEW}")
    zone.in_trouble(zone.in_trouble(daemon))
    assert zone.server.queries("A").count("nas.site.test") == 1
