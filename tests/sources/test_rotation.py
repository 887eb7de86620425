"""Names that give one address at a time: the real sources, on a seeded DNS and a virtual clock."""

import os
import time
from concurrent.futures import Future
from functools import partial
from random import Random

import pytest

from guestinit.config import Config, DnsSettings, Entry
from guestinit.model import FOLLOWED, Machine, Volume
from guestinit.runtime import jobs, names
from guestinit.sources import feed
from guestinit.sources.dns import authority, resolver
from guestinit.sources.dns.query import Reply
from guestinit.sources.gather import Caller
from tests.fleet.guests import dns_bound
from tests.sources.rig import LoneSources

A, B, C, D, ELSEWHERE = (f"192.0.2.{number}" for number in range(1, 6))
NAME, RESOLVER, OWN_SERVER = "nas.site.test", "127.0.0.1", "127.0.0.2"
DATA = Volume("data", NAME, "/data", "/mnt/data")
QUICK = ["direct", "cache", "libc"]  # there is a server to ask that no cache hides
WAYS = [*QUICK, "cache alone", "split view", "forwarder alone"]
SEEDS = range(int(os.environ.get("ROTATION_SEEDS", "1")))


class Site:
    """A guest's daemon, and the DNS around it."""

    def __init__(self, folder, patch, way, seed, weights, ttl=30):
        self.way, self.random, self.weights, self.ttl = way, Random(seed), weights, ttl
        self.now, self.queries, self.trouble, self.cache = 1000.0, [], {}, {}
        (folder / "resolv.conf").write_text(f"nameserver {RESOLVER}\n")
        settings = DnsSettings(hosts_file=folder / "hosts", resolv_conf=folder / "resolv.conf")
        entry = Entry(
            "local", {"name": "data", "nfsvolume": DATA.nfsvolume, "mountpoint": "/mnt/d"}
        )
        self.config = Config(
            state_dir=folder / "state", run_dir=folder / "run", dns=settings, volumes=(entry,)
        )
        patch.setattr(time, "monotonic", lambda: self.now)
        patch.setattr(feed, "Ledger", partial(feed.Ledger, clock=time.monotonic))
        patch.setattr(os, "fsync", lambda _: None)
        patch.setattr(jobs, "submit", at_once)
        patch.setattr(feed, "Random", lambda: Random(seed))
        patch.setattr(resolver, "ask", self.ask)
        patch.setattr(authority, "ask", self.ask)
        patch.setattr(names, "resolve", self.as_libc)
        patch.setattr(resolver, "_services", lambda *_: ["resolve" if way == "libc" else "dns"])
        self.restart()
        (self.first,) = self.live()

    def ask(self, server, name, kind, _):
        self.now += 0.002
        self.queries.append(self.now)
        if kind == "NS" or name.startswith("ns."):
            records = {
                ("site.test.", "NS"): ("ns.site.test.",),
                ("ns.site.test.", "A"): (OWN_SERVER,),
            }
            return Reply(records.get((name, kind), ()), 300, name=name)
        if server[0] == OWN_SERVER and "alone" in self.way:
            return None
        drawn = self.random.choices([*self.weights], self.weights.values())
        if server[0] == OWN_SERVER and self.way == "split view":
            drawn = [ELSEWHERE]
        records = tuple(a for a in drawn if (":" in a) == (kind == "AAAA"))
        if server[0] == OWN_SERVER or self.way in ("direct", "forwarder alone"):
            return Reply(records, self.ttl, name=name, is_authoritative="alone" not in self.way)
        if self.cache.get(kind, ((), 0))[1] <= self.now:
            self.cache[kind] = records, self.now + self.ttl
        return Reply(self.cache[kind][0], int(self.cache[kind][1] - self.now), name=name)

    def as_libc(self, name):
        return {a for kind in ("A", "AAAA") for a in self.ask((RESOLVER,), name, kind, 0).records}

    def restart(self, boot="first"):
        machine = Machine("guest", boot)
        self.sources = LoneSources(self.config, machine, "none", Caller.DAEMON)
        self.settle()

    def settle(self):
        for _ in range(100):
            self.now += 0.001
            self.sources.poll(self.trouble)
            if not self.sources.busy():
                return
        raise AssertionError("the sources never rest")

    def refresh(self):
        self.sources.demand()
        self.settle()

    def lookups(self, seconds):
        """Yields after each."""
        end = self.now + seconds
        while (due := self.sources.next_due()) < end:
            self.now = max(self.now, due)
            self.settle()
            yield
        self.now = max(self.now, end)

    def run(self, seconds):
        list(self.lookups(seconds))

    def fall_silent(self):
        self.trouble = {"data": self.now}
        self.settle()

    def live(self):
        return {each.address for each in self.sources.candidates(DATA).found if each.live}

    def seconds_until(self, expected):
        began = self.now
        if self.live() != expected:
            assert any(self.live() == expected for _ in self.lookups(4000)), self.live()
        return self.now - began

    def is_within_the_bound(self):
        starts = range(0, len(self.queries), 7)
        spans = ((i, j) for i in starts for j in range(i + 200, len(self.queries), 7))
        return all(j - i < dns_bound(self.queries[j] - self.queries[i]) for i, j in spans)


def at_once(work):
    outcome = Future()
    try:
        outcome.set_result(work())
    except IndexError as error:  # as a lookup's worker ends
        outcome.set_exception(error)
    return outcome


@pytest.fixture
def site(tmp_path, monkeypatch):
    return lambda *arguments, **options: Site(tmp_path, monkeypatch, *arguments, **options)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("weights", [(1, 1), (1, 1, 1), (4, 1)], ids=str)
def test_a_rotating_name_never_looks_withdrawn_whatever_happens(site, weights, way, seed):
    ttl = Random(f"{weights} {seed}").choice([0, 5, 30])
    site = site(way, seed, dict(zip((A, B, C), weights)), ttl)
    for _ in range(12):
        for _ in site.lookups(10 * max(ttl, 5)):
            assert site.first in site.live()
        is_known = len(site.live() - {ELSEWHERE}) > 1 and site.now > 1000 + 50 * max(ttl, 5)
        site.trouble = {}
        site.random.choice([site.restart, site.refresh, *[site.fall_silent] * is_known])()
        assert site.first in site.live()
    assert site.is_within_the_bound()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("way", QUICK)
def test_the_rare_address_of_a_weighted_name_is_kept(site, way, seed):
    site = site(way, seed, {A: 1})
    site.weights = {A: 1, B: 9}
    assert all(A in site.live() for _ in site.lookups(3600))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("way", QUICK)
def test_a_name_that_begins_to_rotate_keeps_its_old_address(site, way, seed):
    site = site(way, seed, {A: 1})
    site.run(3600)
    site.weights = {A: 1, B: 1}
    assert all(A in site.live() for _ in site.lookups(1800))


@pytest.mark.parametrize("age", [0, 1800])
@pytest.mark.parametrize(("old", "new"), [(A, B), ("2001:db8::1", "2001:db8::2")])
@pytest.mark.parametrize("way", QUICK)
def test_a_cut_over_and_its_roll_back_each_take_one_lookup(site, way, old, new, age):
    site = site(way, 0, {old: 1})
    site.run(age)
    for address in (new, old, new):
        site.weights = {address: 1}
        assert site.seconds_until({address}) < (73 if way == "libc" else 37)
    assert site.is_within_the_bound()


@pytest.mark.parametrize("way", QUICK)
def test_a_name_may_change_its_family(site, way):
    site = site(way, 0, {A: 1})
    site.weights = {"2001:db8::1": 1}
    assert site.seconds_until({"2001:db8::1"}) < (73 if way == "libc" else 37)


@pytest.mark.parametrize("way", WAYS[3:])
def test_with_only_a_resolver_to_ask_a_cut_over_takes_two_more_answers(site, way):
    site = site(way, 0, {A: 1})
    site.run(1800)
    site.weights = {B: 1}
    assert site.seconds_until({B}) < (37 + 12 if way == "forwarder alone" else 3 * 37)


@pytest.mark.parametrize("way", WAYS)
def test_a_roll_back_before_the_change_was_confirmed_ends_at_the_first_address(site, way):
    site = site(way, 0, {A: 1})
    site.weights = {B: 1}
    assert any(B in site.live() for _ in site.lookups(100))
    site.weights = {A: 1}
    site.seconds_until({A})


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("is_hurried", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_an_address_that_leaves_the_rotation_is_withdrawn(site, way, is_hurried, seed):
    site = site(way, seed, {A: 1, B: 1, C: 1})
    site.run(1800)
    assert site.live() == {A, B, C}
    del site.weights[A]
    if is_hurried:
        site.run(30)  # for the cache
        site.refresh()
    quickly = 40 if is_hurried else 600
    assert site.seconds_until({B, C}) < (quickly if way in QUICK else 110 * 36)


@pytest.mark.parametrize("way", QUICK)
def test_in_an_outage_the_first_new_answer_counts_and_so_does_the_next(site, way):
    site = site(way, 0, {A: 1})
    for address in (B, C, D):
        site.weights = {address: 1}
        site.fall_silent()
        assert site.seconds_until({address}) < 0.5
        site.trouble = {}
        site.run(2)


def test_after_a_long_outage_the_new_address_waits_for_no_confirming(site):
    site = site("direct", 0, {A: 1})
    site.fall_silent()
    site.run(40)
    site.weights, before = {B: 1}, len(site.queries)
    site.seconds_until({B})
    assert len(site.queries) - before == 2  # A and AAAA


def test_the_outage_of_one_volume_confirms_nothing_for_another(site):
    site = site("direct", 0, {A: 1})
    site.weights = {B: 1}
    site.now += 1
    site.fall_silent()
    healthy = site.sources.candidates(DATA._replace(name="healthy")).found
    assert (site.live(), {each.address for each in healthy if each.live}) == ({B}, {A, B})


@pytest.mark.parametrize("rotated", [False, True])
def test_an_outage_just_after_a_reboot_knows_whether_the_name_rotated(site, rotated):
    site = site("direct", 0, {A: 1, B: rotated})
    site.run(600)
    site.weights = {A: 1}
    site.restart("second")
    site.weights = {B: 1}
    site.fall_silent()
    site.run(1)
    assert site.live() == ({A, B} if rotated else {B})


def test_only_the_latest_answer_is_taken_on_trust(site):
    site = site("direct", 0, {A: 1, B: 1, C: 1})
    site.run(600)
    assert [each.needs_proof for each in site.sources.candidates(DATA).found] == [False, True, True]


def test_a_followed_name_is_remembered_through_a_start_that_finds_its_mount_late(site):
    site, theirs = (
        site("direct", 0, {A: 1, B: 1}),
        Volume("t", "t.test", "/", "/t", origin=FOLLOWED),
    )
    site.sources.follow((theirs,))
    site.run(600)
    site.now += 60
    site.restart()
    site.sources.follow((theirs,))
    site.settle()
    assert {each.address for each in site.sources.candidates(theirs).found} == {A, B}


def test_confirming_leaves_half_of_the_budget_for_an_outage(site):
    site = site("direct", 0, {A: 1}, ttl=5)
    for number in range(10, 30):
        site.weights = {f"192.0.2.{number}": 1}
        site.run(6)
    before = len(site.queries)
    site.fall_silent()
    site.run(10)
    assert len(site.queries) - before > 20 and site.is_within_the_bound()
