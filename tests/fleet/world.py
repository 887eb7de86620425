"""The services that a fleet shares, what befalls it, and what is measured."""

import heapq
import math
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass
from random import Random
from typing import Optional

CLOUDAPI_RATE, CLOUDAPI_BURST = 10, 30  # its default throttle, for a whole account
QUERIES = {"dns": 2, "cloudapi": 1}  # A and AAAA


@dataclass(frozen=True)
class Scenario:
    title: str
    window: tuple[int, int]  # the seconds that are measured; the run ends with them
    boot_spread: float = 120
    repeat: Optional[tuple[str, float]] = None  # what each guest does over and over, how often
    outage: tuple[float, float] = (0, 0)
    moved_in: Optional[str] = None  # the service that learns the shared volume's new address
    move_takes: float = 20


SCENARIOS = {
    "steady": Scenario("Steady state", (300, 900)),
    "boot": Scenario("All boot in one second", (0, 300), boot_spread=1),
    "reboots": Scenario("5 s reboot loop", (180, 360), boot_spread=5, repeat=("boot", 5)),
    "refreshes": Scenario("`refresh` every second", (180, 360), 30, repeat=("refresh", 1)),
    "move": Scenario("Shared volume moves (metadata)", (300, 420), moved_in="metadata"),
    "rename": Scenario("Shared volume moves (DNS)", (300, 420), moved_in="dns"),
    "lost": Scenario(
        "Shared volume is gone for ten minutes", (300, 920), moved_in="dns", move_takes=600
    ),
    "outage": Scenario("Ten-minute outage ends", (900, 1200), outage=(300, 900)),
}
THROUGH_CLOUDAPI = Scenario("Shared volume moves (CloudAPI)", (300, 1500), moved_in="cloudapi")


class World:
    def __init__(self, scenario, design, size, seed=1):
        self.scenario = scenario
        self.size = size
        self.random = Random(seed)
        self.services = ["metadata", "dns"] + ["cloudapi"] * (scenario.moved_in == "cloudapi")
        self.requests = defaultdict(Counter)  # by service and second
        self.queries = Counter()  # of DNS, by guest, to a name's own servers too
        self.fetches = Counter()  # of metadata, by second
        self.throttled = 0
        self.recovered = {}  # guest to the seconds from the news being out to its hearing it
        self._allowance = (CLOUDAPI_BURST, 0)
        self._run([design(self) for _ in range(size)])

    def request(self, guest, service, now, keys=0):
        """Whether the service answers."""
        scenario = self.scenario
        down = service == "metadata" and scenario.outage[0] <= now < scenario.outage[1]
        self.count(guest, service, now, 1 if down else keys or QUERIES[service])
        self.fetches[int(now)] += service == "metadata"
        if down or (service == "cloudapi" and self._throttles(now)):
            return False
        news = scenario.window[0] + (scenario.move_takes if scenario.moved_in else 0)
        if service == (scenario.moved_in or "metadata") and now >= news:
            self.recovered.setdefault(guest, now - news)
            guest.trouble = None
        return True

    def count(self, guest, service, now, requests):
        self.requests[service][int(now)] += requests
        if service in ("dns", "authority") and now >= self.scenario.window[0]:
            self.queries[guest] += requests

    def load(self, service):
        """The peak and mean requests a second."""
        counts = [self.requests[service][second] for second in range(*self.scenario.window)]
        return max(counts), statistics.mean(counts)

    def fetches_per_guest_minute(self):
        start, end = self.scenario.window
        return (
            sum(self.fetches[each] for each in range(start, end)) / self.size / (end - start) * 60
        )

    def recovery(self):
        """The median and the slowest guest's seconds; infinite for one that never heard."""
        times = [*self.recovered.values(), *[math.inf] * (self.size - len(self.recovered))]
        return statistics.median(times), max(times)

    def _throttles(self, now):
        tokens, then = self._allowance
        tokens = min(CLOUDAPI_BURST, tokens + (now - then) * CLOUDAPI_RATE)
        self._allowance = (tokens - (tokens >= 1), now)
        self.throttled += tokens < 1
        return tokens < 1

    def _events(self):
        scenario = self.scenario
        at = self.random.uniform(0, scenario.boot_spread)
        yield at, "boot"
        if scenario.moved_in:
            yield scenario.window[0] + self.random.random(), "silence"
        while scenario.repeat:
            at += scenario.repeat[1]
            yield at, scenario.repeat[0]
        yield math.inf, None

    def _life(self, guest):
        """Yields each time at which the guest next does something."""
        due = math.inf
        for at, event in self._events():
            while due < at:
                yield due
                due = max(due, guest.step(due))
            yield at
            if event == "silence":
                guest.trouble = at
            else:
                getattr(guest, event)(at)
            due = max(at, guest.step(at))

    def _run(self, guests):
        lives = [self._life(guest) for guest in guests]
        queue = sorted((next(life), index) for index, life in enumerate(lives))
        while queue[0][0] < self.scenario.window[1]:
            index = queue[0][1]
            heapq.heapreplace(queue, (next(lives[index]), index))
