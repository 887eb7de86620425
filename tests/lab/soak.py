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
from tests.lab.strangers import assert_unvisited, stranger_for
from tests.lab.waiting import say

# A generous budget, as the soak packs a year's moves into minutes.
SETTINGS = "[metadata]\ninterval = 5\nrefill = 1\n"
EVENTS_A_ROUND = 10
STORAGE_VM = "/zones/3f0c1b52-7a68-4c1b-9d3e-5e2a9d80f6a3/data"


class Soak:
    def __init__(self, lab, seed):
        self.lab, self.scenario, self.random = lab, Scenario(lab), random.Random(seed)
        self.counts, self.samples = Counter(), []
        self.records = 0

    def run(self, events):
        lab, scenario = self.lab, self.scenario
        lab.configure(SETTINGS)
        lab.dns.set_ttl(5)
        self.add("v3", "vers=3", lab.server(), named=True)
        self.add("nconnect", "vers=3,nconnect=4", lab.server(), named=False)
        self.add("v4", "vers=4.1", lab.server(), named=False)
        self.add("six", "vers=4.2", lab.server(subnet="ipv6"), named=True)
        self.triton = self.add("triton", "vers=3", lab.server("ganesha"), True, path=STORAGE_VM)
        self.twin = stranger_for(lab, scenario.volumes)
        flavours = sorted({volume.server.flavour for volume in scenario.volumes})
        self.spares = {flavour: lab.server(flavour) for flavour in flavours}
        for spare in self.spares.values():
            spare.add_address(subnet="ipv6")
        scenario.start()
        kinds = [self.move] * 3 + [self.planned_move, self.outage, self.source_fault, self.stranger]
        kinds += [self.restart, self.new_fsid, self.migration, self.lose_state, self.clock_step]
        kinds += [self.older_copy, self.power_cut, self.stalled_node]
        deck = []
        for number in range(1, events + 1):
            deck = deck or self.random.sample(kinds, len(kinds))
            # One process lives through the second half, so that any growth shows.
            event = self.kill if number % 6 == 3 and number <= events / 2 else deck.pop()
            self.counts[event.__name__] += 1
            event(self.random.choice(scenario.volumes))
            time.sleep(self.random.uniform(0, 1.5))
            if number % EVENTS_A_ROUND == 0 or number in (events // 2, events):
                self.heal()
                say(f"soak: {number} of {events} events; {self.samples[-1]}")
        assert "a pass failed" not in lab.daemon.log()
        self.records += scenario.verify()
        assert_unvisited(self.twin)
        self.check_flat()

    def add(self, name, options, server, named, **export):
        return self.scenario.add(name, options, server.export(has_journal=True, **export), named)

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

    def stranger(self, volume):
        """It takes every address that the server had, before the new one is announced.

        It comes at once, unless the mount may be just connecting. Then it has no connection that a
        stranger would reset, and the fence closes only once the silence is noticed.
        """
        vacated, is_connected = volume.server.addresses, self.is_writing(volume)
        address = volume.server.move(subnet=self.subnet(volume))
        time.sleep(0 if is_connected else 4)
        self.twin.server.set_addresses([*self.twin.server.addresses[-4:], *vacated])
        time.sleep(self.random.uniform(0, 5))
        self.scenario.announce(volume, address)

    def is_writing(self, volume):
        status, syncs = self.scenario.status(volume), volume.writer.syncs()
        is_settled = status.get("ready") and status["address"] == volume.server.address
        return is_settled and syncs[1:] and self.lab.now() - syncs[-2] < 1

    def restart(self, volume, new_fsid=False):
        self.settle(volume)
        volume.server.restart(self.random.random() < 0.5, new_fsid, self.subnet(volume))
        self.reclaim(volume)

    def power_cut(self, volume):
        self.settle(volume)
        volume.server.cut_power()
        if self.random.random() < 0.5:
            volume.server.move(subnet=self.subnet(volume))
        volume.server.restore_power()
        self.reclaim(volume)

    def reclaim(self, volume):
        """Locks can be reclaimed only in the grace period, which is a sixth of Triton's here. So
        the sources are up, and the daemon is told to look."""
        self.scenario.announce(volume, volume.server.address)
        self.lab.daemon.refresh()
        self.lab.wait_until(lambda: volume.export.locks("records"), f"{volume.name}'s lock")
        self.scenario.arrived(volume)

    def spare_for(self, volume):
        """A server of the same kind, and its address of the same family."""
        spare = self.spares[volume.server.flavour]
        return spare, spare.addresses[":" in volume.server.address]

    def older_copy(self, volume):
        """It is announced, or takes the server's addresses. The server then turns up elsewhere."""
        self.settle(volume)
        spare, address = self.spare_for(volume)
        copy = spare.serve(volume.export.snapshot())
        before, own, vacated = copy.fingerprint(), spare.addresses, volume.server.addresses
        time.sleep(self.random.uniform(2, 4))
        volume.server.move(subnet=self.subnet(volume))
        if self.random.random() < 0.5:
            spare.set_addresses([*own, *vacated])
        else:
            self.scenario.announce(volume, address)
        self.lab.daemon.refresh()

        def status():
            return str(self.scenario.status(volume))

        self.lab.wait_until(lambda: "older copy" in status(), status)
        self.scenario.announce(volume, volume.server.address)
        self.lab.daemon.refresh()
        self.scenario.arrived(volume)
        assert copy.fingerprint() == before, f"a copy of {volume.name} was written to"
        spare.set_addresses(own)
        copy.remove()

    def stalled_node(self, _):
        """A second node is listed, while the one in use sits on a write for less than a lease."""
        volume = self.random.choice([volume for volume in self.scenario.volumes if volume.named])
        self.settle(volume)
        (spare, address), home = self.spare_for(volume), volume.server.address
        node, seconds = spare.serve(volume.export), self.random.randint(3, 7)
        self.scenario.announce(volume, home, address)
        self.lab.daemon.refresh()
        volume.server.stall(seconds)
        time.sleep(seconds)
        volume.server.wake()
        volume.writer.wait_for_progress()
        assert self.scenario.status(volume)["address"] == home, f"{volume.name} failed over"
        self.scenario.announce(volume, home)
        self.lab.daemon.refresh()
        node.remove(keep_disk=True)

    def new_fsid(self, _):
        self.restart(self.triton, new_fsid=True)

    def migration(self, _):
        """No open file outlives one, so the writer finishes first and another starts after."""
        lab, volume = self.lab, self.triton
        self.settle(volume)
        self.records += self.scenario.verify(volume)
        volume.server.migrate()
        lab.wait_until(lambda: not lab.run("ls /mnt/triton/records", False).returncode, every=1)
        lab.wait_for("triton", ready=True)
        self.scenario.write(volume)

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
        """The lab's servers share the guest's clock. Set back a day, Ganesha would stay in its
        grace period for that day, even for a stock mount."""
        self.lab.wait_until(lambda: not self.triton.server.is_in_grace(), "Ganesha's grace to end")
        self.lab.call("set_clock", time.time() + self.random.choice([-86400, 86400]))

    def heal(self):
        self.settle(*self.scenario.volumes)
        self.lab.daemon.refresh()  # a new process loads its libraries only at its first lookup
        self.samples.append(self.sample())

    def settle(self, *volumes):
        """Ends the faults. The volumes must then reach their newest addresses unaided."""
        lab = self.lab
        lab.metadata.silent, lab.metadata.failure, lab.metadata.garbage = False, False, None
        if not lab.dns.process:
            lab.dns.start()
        for volume in volumes:
            self.scenario.arrived(volume, timeout=150)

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
    parser.add_argument("--events", type=int, default=300)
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
    print(f"{soak.records} records written; no byte lost, no writer error, no lock lost")


if __name__ == "__main__":
    main()
