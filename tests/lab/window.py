"""`python -m tests.lab.window`: how young a snapshot must be to pass for its volume.

Under a busy writer it takes a snapshot, silences the server a moment later, and announces the copy.
The table says how often a copy that lacked acknowledged records was refused.
"""

import argparse
import random
import time
from collections import defaultdict
from contextlib import closing

from tests.bench.report import table
from tests.lab.plugin import Keeper
from tests.lab.versions import VERSIONS, Versions
from tests.lab.waiting import say

AGES = (0.1, 0.25, 0.5, 1, 2)
KINDS = ("append", "overwrite", "sqlite")


def trial(lab, kind, age):
    """For each version, whether the copy was refused, or None if it may have lacked nothing."""
    versions = Versions(lab)
    servers = versions.servers()
    versions.start_writers(kind, pause=0.01)

    def offer(volume, server):
        time.sleep(2 + random.random())  # at any phase of the daemon's polling
        snapshot = volume.export.snapshot(then=f"sleep {age}; ip link set eth0 down")
        thawed = lab.now() - age
        volume.server.remove_address()
        volume.server.run("ip link set eth0 up")
        # The first record after the thaw may have been written before it.
        return server.serve(snapshot), sum(at > thawed for at in volume.writer.syncs()) > 1

    def is_refused(volume, copy):
        def settled():
            status = versions.status(volume)
            is_there = status["address"] == copy.server.address
            return (is_there or status["state"] == "blocked") and status

        return lab.wait_until(settled, every=0.3)["address"] != copy.server.address

    copies, are_lacking = zip(*versions.each(offer, servers))
    versions.point_at(copies)
    outcomes = versions.each(is_refused, copies)
    return [outcome if is_lacking else None for outcome, is_lacking in zip(outcomes, are_lacking)]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.lab.window", description=__doc__)
    parser.add_argument("--ages", nargs="+", type=float, default=AGES, help="in seconds")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, help="of writer")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    refusals = defaultdict(list)
    with closing(Keeper()) as keeper:
        keeper.prepare()
        for kind in options.kinds * options.rounds:
            for age in options.ages:
                outcomes = trial(keeper.clean_lab(), kind, age)
                say(f"{kind}, {age} s, refused: {outcomes}")
                for version, outcome in zip(VERSIONS, outcomes):
                    refusals[kind, version, age] += [] if outcome is None else [outcome]

    def row(*case):
        cells = (refusals[(*case, age)] for age in options.ages)
        return *case, *(f"{sum(cell)} of {len(cell)}" for cell in cells)

    heading = ["Writer", "Version", *(f"{age:g} s" for age in options.ages)]
    table(heading, [row(kind, version) for kind in options.kinds for version in VERSIONS])


if __name__ == "__main__":
    main()
