"""A writer's stall in a guest that has many volumes, processes and open files."""

import time
from functools import partial

from tests.bench.rig import LOOK_EVERY
from tests.bench.stalls import SHORT_OUTAGE, has_moved

HOLDERS = """
for n in $(seq {processes}); do
    folder=/mnt/busy$((n % {volumes}))
    sleep infinity 3>$folder/$n.a 4>$folder/$n.b &
done
sleep 2; echo ready; wait
"""


def is_at_rest(lab):
    """After a move, and after new files, the daemon takes its notes afresh."""
    before = lab.daemon.cpu_seconds()
    time.sleep(3)
    return lab.daemon.cpu_seconds() - before < 0.6 and lab.daemon.footprint()["children"] == 0


def busy_guest(rig, moves, volumes):
    """On one server, with ten processes for each volume, each writing to two files."""
    lab, first = rig.lab, rig.alone("busy0", "", named=True)
    lab.spoiled = True
    for number in range(1, volumes):
        rig.add(f"busy{number}", export=first.server.export(f"/exports/{number}")).host = first.host
    rig.publish()
    rig.start_traced(pause=0.05, writing=[first])
    holders = lab.spawn(HOLDERS.format(processes=10 * volumes, volumes=volumes))
    lab.wait_until(lambda: "ready" in holders.output(), holders.output, 300, LOOK_EVERY)
    found = {"stalls": [], "stages": []}
    for number in range(1, moves + 1):
        lab.wait_until(partial(is_at_rest, lab), timeout=120)
        rig.refill_budget()
        (move,) = rig.move_after(SHORT_OUTAGE + rig.random.random(), [first])
        found["stalls"].append(rig.stall(move))
        lab.wait_until(partial(has_moved, rig, number), timeout=120, every=LOOK_EVERY)
        found["stages"].append(rig.stages(move))
    lab.wait_until(partial(is_at_rest, lab), timeout=120)
    memory = lab.daemon.footprint()["KiB"] / 1024
    return {**found, "memory": memory, "records": first.writer.verify(first.export)}


def busy(rig, moves):
    return busy_guest(rig, moves, 10)


def very_busy(rig, moves):
    return busy_guest(rig, max(moves // 4, 1), 100)
