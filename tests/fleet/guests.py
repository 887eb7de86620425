"""Guests on a virtual clock: guestinit's own schedule and budget, and three simpler designs."""

import math

from guestinit.config import CloudApiSettings, Config
from guestinit.model import Machine
from guestinit.sources import budget, schedule
from guestinit.sources.budget import Limit, Purpose
from guestinit.sources.dns import authority
from guestinit.sources.metadata import choose_keys, wanted_keys
from guestinit.sources.record import Record
from guestinit.sources.schedule import Attempt, Schedule

CONFIG = Config()
KEYS = wanted_keys(CONFIG)
CLOUDAPI = CloudApiSettings(url="", account="", key=None)
METADATA = CONFIG.metadata
TTL = 30
TO_FIND_SERVERS = 6  # queries: four levels up from a name in CNS, and two servers' addresses
UPTIME_AT_START = 3  # how far into a boot the agent starts
LIMITS = {
    "metadata": Limit(METADATA.burst, METADATA.refill),
    "dns": schedule.DNS_LIMIT,
    "cloudapi": Limit(CLOUDAPI.burst, CLOUDAPI.refill),
}
PACES = {
    "metadata": schedule.metadata_pace(METADATA),
    "dns": schedule.DNS_PACE,
    "cloudapi": schedule.cloudapi_pace(CLOUDAPI, METADATA.interval),
}


def dns_bound(seconds):
    """A guest's queries for one name, as docs/budget.md promises."""
    return 200 + seconds + (1 + seconds / 1.5) + TO_FIND_SERVERS * (1 + seconds // 300)


class Guestinit:
    """A guest with one volume, which has a name in DNS."""

    def __init__(self, world):
        self.world = world
        self.trouble = None
        self.buckets = {}
        self.authority_due = self.servers_known_until = 0
        self.schedules = {}

    def boot(self, now):
        self.machine = Machine("guest", str(now), now - UPTIME_AT_START)
        self.answer = Record({})
        self.schedules = {s: Schedule(PACES[s], self.world.random) for s in self.world.services}
        self.ask(Purpose.BOOT, now)

    def refresh(self, now):
        self.ask(Purpose.COMMAND, now)

    def ask(self, purpose, now):
        self.schedules["metadata"].ask(purpose, now)
        self.schedules["dns"].ask(purpose, now)

    def step(self, now):
        for service, timing in self.schedules.items():
            purpose = timing.due(now, self.trouble)
            if purpose:
                self.look(service, timing, purpose, now)
        return min((each.next(self.trouble) for each in self.schedules.values()), default=math.inf)

    def ask_the_names_own_server(self, now):
        if now >= self.servers_known_until:
            self.servers_known_until = now + authority.REMEMBERED_FOR
            self.world.count(self, "dns", now, TO_FIND_SERVERS)
        if now >= self.authority_due:
            self.authority_due = now + schedule.AUTHORITY_GAP
            self.world.count(self, "authority", now, 1)

    def look(self, service, timing, purpose, now):
        limit = LIMITS[service]
        saved = self.buckets.get(service) or budget.full(limit, self.machine, now)
        bucket = budget.credit(saved, limit, self.machine, now)
        wait = budget.wait(bucket, limit, purpose)
        if wait:
            if saved.boot != bucket.boot:
                self.buckets[service] = bucket
            timing.refused(purpose, now, wait)
            return
        self.buckets[service] = budget.spend(bucket, purpose)
        keys = choose_keys(KEYS, self.answer, purpose) if service == "metadata" else ()
        if service == "dns" and self.trouble:
            self.ask_the_names_own_server(now)
        answered = self.world.request(self, service, now, len(keys))
        if answered and keys:
            self.answer = Record({}, read=self.answer.read.union(keys))
        failures = 0 if answered else 1 + (timing.last.failures if timing.last else 0)
        timing.attempted(
            Attempt(purpose, now, now, failures, ttl=TTL if service == "dns" else None)
        )


class Poller:
    """Asks at each boot and each refresh, and every `period` seconds. It has no budget."""

    def __init__(self, period, world):
        self.period = period
        self.world = world
        self.trouble = None
        self.due = math.inf

    def boot(self, now):
        self.due = now

    refresh = boot

    def step(self, now):
        if self.due <= now:
            self.due = now + self.period
            self.world.request(self, "metadata", now, keys=2)
            self.world.request(self, "dns", now)
        return self.due
