"""A writer's stall in a guest that has many volumes, processes and open files."""

import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from tests.bench.rig import LOOK_EVERY
from tests.bench.stalls import SHORT_OUTAGE

HOLDERS = """
for n in $(seq {processes}); do
    folder=/mnt/busy$((n % {volumes}))
    sleep infinity 3>$folder/$n.a 4>$folder/$n.b &
done
sleep 2; echo ready; wait
"""
SECOND_CORE = "/sys/devices/system/cpu/cpu1/online"


class Busy:
    """On one server, with ten processes for each volume, each writing to two files."""

    def __init__(self, rig, volumes, are_folders=False):
        self.rig, self.lab, self.first = rig, rig.lab, rig.alone("busy0", "", named=True)
        self.lab.spoiled, server = True, self.first.server
        for number in range(1, volumes):
            if are_folders:
                export = replace(self.first.export, path=f"{self.first.export.path}/{number}")
                server.run(["mkdir", export.path])
            else:
                export = server.export(f"/exports/{number}")
            rig.add(f"busy{number}", export=export).host = self.first.host
        rig.publish()
        rig.start_traced(pause=0.05, writing=[self.first], lock=False)
        holders = self.lab.spawn(HOLDERS.format(processes=10 * volumes, volumes=volumes))
        self.lab.wait_until(lambda: "ready" in holders.output(), holders.output, 300, LOOK_EVERY)

    def move(self, meanwhile=lambda: None):
        rig = self.rig
        self.await_rest()
        rig.refill_budget()
        (move,) = rig.move_after(SHORT_OUTAGE + rig.random.random(), [self.first], meanwhile)
        stall = rig.stall(move)
        self.lab.wait_until(self._has_arrived, timeout=120, every=LOOK_EVERY)
        return stall, rig.stages(move)

    def measure(self, moves, meanwhile=lambda: None):
        stalls, stages = zip(*(self.move(meanwhile) for _ in range(moves)))
        return {"stalls": stalls, "stages": stages}

    def time_commands(self):
        """Seconds for each, with the daemon running."""
        self.await_rest()
        commands = "status", f"check busy0 {self.first.server.address}", "doctor", "refresh"
        timed = partial(self.rig.timed, check=False)
        return {c.split()[0]: [timed(f"guestinit {c}") for _ in range(3)] for c in commands}

    def restart(self):
        """With no grace period, which the stall is not to count."""
        self.first.server.stop()
        self.first.server.start(grace=False)

    @contextmanager
    def on_one_core(self):
        """Which the server shares."""
        self.lab.run(f"echo 0 >{SECOND_CORE}")
        yield
        self.lab.run(f"echo 1 >{SECOND_CORE}")

    def await_rest(self):
        """After a move, and after new files, the daemon takes its notes afresh."""

        def is_at_rest():
            before = daemon.cpu_seconds()
            time.sleep(2)
            return daemon.cpu_seconds() - before < 0.5 and daemon.footprint()["children"] == 0

        daemon = self.lab.daemon
        self.lab.wait_until(is_at_rest, timeout=120)

    def finish(self):
        self.await_rest()
        memory = self.lab.daemon.footprint()["KiB"] / 1024
        found = {"memory": memory, "commands": self.time_commands()}
        return {**found, "records": self.first.writer.verify(self.first.export)}

    def _has_arrived(self):
        address, volumes = self.first.server.address, self.lab.daemon.published()["volumes"]
        return all(volume["address"] == address and volume["ready"] for volume in volumes)


def busy(rig, moves):
    guest = Busy(rig, 10)
    return guest.measure(moves) | guest.finish()


def on_both(guest, moves, meanwhile=lambda: None):
    """On two cores, and on one."""
    found = guest.measure(moves, meanwhile)
    with guest.on_one_core():
        return {**found, "one core": guest.measure(moves, meanwhile)["stalls"]}


def very_busy(rig, moves):
    guest = Busy(rig, 100)
    return on_both(guest, moves) | guest.finish()


def folders(rig, moves):
    guest = Busy(rig, 100, are_folders=True)
    return on_both(guest, moves) | guest.finish()


def restarted(rig, moves):
    guest = Busy(rig, 100)
    return on_both(guest, moves, guest.restart) | guest.finish()
