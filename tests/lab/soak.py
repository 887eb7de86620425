"""`make soak`: seeded random events under checksummed writers. No byte may be lost."""

import argparse
import random
import time
from collections import Counter
from contextlib import closing

from tests.lab.image import ensure_image
from tests.lab.lab import Lab
from tests.lab.machine import host_lock
from tests.lab.scenario import Scenario
from tests.lab.waiting import say

# A generous budget, as the soak packs a year's moves into minutes.
SETTINGS = "[metadata]\ninterval = 5\nrefill = 1\n"
EVENTS_A_ROUND = 10


class Soak:
    def __init__(self, lab, seed):
        self.lab, self.scenario, self.random = lab, Scenario(lab), random.Random(seed)
        self.counts, self.samples = Counter(), []

    def run(self, events):
        lab, scenario = self.lab, self.scenario
        lab.configure(SETTINGS)
        lab.dns.set_ttl(5)
        scenario.add("v3", "vers=3", named=True)
        scenario.add("nconnect", "vers=3,nconnect=4")
        scenario.add("v4", "vers=4.1")
        scenario.add("six", "vers=4.2", lab.server(subnet="ipv6").export(), named=True)
        scenario.start()
        kinds = [self.move] * 3 + [self.planned_move, self.outage, self.source_fault]
        kinds += [self.lose_state, self.clock_step]
        for number in range(1, events + 1):
            # One process lives through the second half, so that any growth shows.
            event = self.random.choice(kinds + [self.kill] * 2 * (number <= events / 2))
            self.counts[event.__name__] += 1
            event(self.random.choice(scenario.volumes))
            time.sleep(self.random.uniform(0, 1.5))
            if number % EVENTS_A_ROUND == 0 or number in (events // 2, events):
                self.heal()
                say(f"soak: {number} of {events} events; {self.samples[-1]}")
        assert "a pass failed" not in lab.daemon.log()
        self.records = scenario.verify()
        self.check_flat()

    def subnet(self, volume):
        return "ipv6" if ":" in volume.server.address else self.random.choice(["main", "other"])

    def move(self, volume):
        self.scenario.move(volume, subnet=self.subnet(volume))

    def planned_move(self, volume):
        self.scenario.announce(volume, volume.server.add_address(subnet=self.subnet(volume)))

    def outage(self, volume):
        volume.server.black_hole()
        time.sleep(self.random.uniform(0.5, 3))
        volume.server.restore()

    def source_fault(self, _):
        fault = self.random.choice(["silent", "failure", "garbage", "dns"])
        if fault == "dns":
            self.lab.dns.stop()
        else:
            setattr(self.lab.metadata, fault, b"<html>\n" if fault == "garbage" else True)

    def kill(self, _):
        self.lab.daemon.kill()
        self.lab.daemon.start()

    def lose_state(self, _):
        self.lab.run("rm -rf /var/lib/guestinit /run/guestinit", check=False)

    def clock_step(self, _):
        self.lab.call("set_clock", time.time() + self.random.choice([-86400, 86400]))

    def heal(self):
        """Ends the faults. Every volume must then reach its newest address unaided."""
        lab = self.lab
        lab.metadata.silent, lab.metadata.failure, lab.metadata.garbage = False, False, None
        if not lab.dns.process:
            lab.dns.start()
        for volume in self.scenario.volumes:
            self.scenario.arrived(volume, timeout=150)
        lab.daemon.refresh()  # a new process loads its libraries only at its first lookup
        self.samples.append(self.sample())

    def sample(self):
        """The least of a few looks, since a probe or a fetch may be under way."""
        looks = []
        for _ in range(5):
            looks.append(self.lab.daemon.footprint())
            time.sleep(0.2)
        return {kind: min(look[kind] for look in looks) for kind in looks[0]}

    def check_flat(self):
        first, *_, last = [s for s in self.samples if s["pid"] == self.samples[-1]["pid"]]
        assert last["KiB"] < first["KiB"] * 1.15, (first, last)
        for kind in ("descriptors", "threads", "children"):
            assert last[kind] <= first[kind] + 3, (first, last)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with host_lock(), closing(Lab(ensure_image())) as lab:
        soak, began = Soak(lab, options.seed), time.monotonic()
        try:
            soak.run(options.events)
        except Exception:
            print(*lab.evidence().values(), sep="\n")
            raise
    print(f"{options.events} events in {time.monotonic() - began:.0f} s: {dict(soak.counts)}")
    print(f"{soak.records} records written; no byte lost, no writer error, every lock held")


if __name__ == "__main__":
    main()
