"""Volumes under writers, each at an address of its own, and the timing of their moves."""

import time
from dataclasses import dataclass

from tests.lab.scenario import Scenario

TRACED = "[Service]\nExecStart=\nExecStart=/usr/bin/python3 /opt/lab/tests/lab/inside/traced.py run"
# Every look is work for the guest, so the benchmark looks seldom. The times come from its logs.
LOOK_EVERY = 1


@dataclass(frozen=True)
class Move:
    volume: object
    silenced: float
    published: float


class Rig(Scenario):
    def __init__(self, lab, random):
        super().__init__(lab)
        self.random = random
        self.addresses = {}  # by volume name

    def pair(self, named):
        """A volume for each NFS version, on a server each."""
        self.alone("v4", "", named)
        self.alone("v3", "vers=3", named)

    def alone(self, name, options, named):
        volume = self.add(name, options, named=named)
        self.addresses[name] = volume.server.address
        return volume

    def crowd(self, count, prefix, named):
        """One server stands for many. Version 4 would notice, and share one connection."""
        server, volumes = self.lab.server(), []
        addresses = [self.lab.network.fresh_address() for _ in range(count)]
        server.set_addresses(addresses)
        for number, address in enumerate(addresses):
            name = f"{prefix}{number}"
            volumes.append(self.add(name, "vers=3", server.export(f"/exports/{name}"), named))
            self.addresses[name] = address
        self.announce_all(volumes)
        return volumes

    def start_traced(self, pause, writing=(), lock=True):
        self.lab.write("/etc/systemd/system/guestinit.service.d/traced.conf", TRACED)
        self.lab.run("systemctl daemon-reload")
        self.start(writers=False)
        self.write(*writing, pause=pause, lock=lock)

    def refill_budget(self):
        """As if the last move had been minutes ago: a missing bucket starts full."""
        self.lab.run("rm -f /var/lib/guestinit/*.budget")

    def silence(self, volumes):
        """Takes their addresses away, and returns when."""
        self._readdress(volumes, dict.fromkeys(volume.name for volume in volumes))
        return self.lab.now()

    def serve_anew(self, volumes):
        """Gives each a new address, in the other subnet, and tells nobody."""
        network = self.lab.network
        network.used &= {address for each in self.lab.servers for address in each.addresses}
        self._readdress(volumes, {each.name: network.fresh_address("other") for each in volumes})

    def announce_all(self, volumes):
        """Publishes their addresses, and returns the time just before it began to."""
        for volume in volumes:
            if volume.named:
                self.lab.dns.records[volume.host] = (self.addresses[volume.name],)
            else:
                volume.host = self.addresses[volume.name]
        began = self.lab.now()
        self.publish()
        if any(volume.named for volume in volumes):
            self.lab.dns.reload()
            return self.lab.dns.reloaded
        return began

    def move_after(self, outage, volumes, meanwhile=lambda: None):
        silenced = self.silence(volumes)
        meanwhile()
        self.serve_anew(volumes)
        self.sleep_until(silenced + outage)
        published = self.announce_all(volumes)
        return [Move(volume, silenced, published) for volume in volumes]

    def move_over(self, outage, spread, volumes):
        """Publishes the moves one by one, at random times in the `spread` after the outage."""
        silenced, moves = self.silence(volumes), []
        self.serve_anew(volumes)
        for number, volume in enumerate(self.random.sample(volumes, len(volumes))):
            # One in each equal part, since so few samples would otherwise bunch.
            phase = (number + self.random.random()) / len(volumes)
            self.sleep_until(silenced + outage + spread * phase)
            moves.append(Move(volume, silenced, self.announce_all([volume])))
        return moves

    def stall(self, move, timeout=120):
        self.sleep_until(move.published + 2 * LOOK_EVERY)
        writer = move.volume.writer
        return writer.wait_for_progress(move.published, timeout, LOOK_EVERY) - move.published

    def stages(self, move):
        """Seconds of each stage. Noticing lies within the outage; the others make up the stall."""
        rows = [line.split() for line in self.lab.read("/run/lab/stages").splitlines()]
        began = {}
        for at, name, stage in rows:
            # An address that a cache has kept may have been verified before the right one.
            is_first = stage not in began or (stage == "verifying" and "moving" not in began)
            if name == move.volume.name and float(at) > move.silenced and is_first:
                began[stage] = float(at)
        began.setdefault("asking", began["verifying"])  # a routine lookup may come first
        return {
            "noticing": began["asking"] - move.silenced,
            "asking": began["verifying"] - move.published,
            "verifying": began["moving"] - began["verifying"],
            "moving": move.published + self.stall(move) - began["moving"],
        }

    def timed(self, command, **options):
        began = self.lab.now()
        self.lab.run(command, timeout=300, **options)
        return self.lab.now() - began

    def sleep_until(self, moment):
        time.sleep(max(0, moment - self.lab.now()))

    def _readdress(self, volumes, changes):
        old = {self.addresses[name] for name in changes}
        self.addresses.update(changes)
        for server in dict.fromkeys(volume.server for volume in volumes):
            new = [changes[volume.name] for volume in volumes if volume.server is server]
            kept = [address for address in server.addresses if address not in old]
            server.set_addresses([*kept, *filter(None, new)])
