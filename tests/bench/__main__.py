"""`make bench`: measures guestinit beside the alternatives. See docs/benchmark.md."""

import argparse
import json
import random
from contextlib import closing
from pathlib import Path

from tests.bench import alternatives, busy, costs, host, relay, report, stalls
from tests.bench.rig import Rig
from tests.lab.machine import host_lock
from tests.lab.plugin import Keeper
from tests.lab.waiting import say

# The crowds come last, so that nothing they leave in the guest can slow the single moves.
IN_THE_LAB = [
    *(stalls.by_dns, stalls.by_metadata, stalls.planned, stalls.planned_when_busy),
    *(stalls.behind_a_cache, stalls.cut_over, stalls.stand_by, stalls.returns),
    *(stalls.network_arrives, relay.relay),
    *(costs.fio, costs.boot, costs.idle, costs.following, alternatives.alternatives),
    *(stalls.after_a_minute, stalls.after_ten_minutes, stalls.one_server),
    *(stalls.many_named, stalls.many_listed, busy.busy, busy.very_busy),
]
PARTS = [*(part.__name__ for part in IN_THE_LAB), "host"]


def measure(chosen, moves, seed):
    """Yields each part's name and results."""
    with closing(Keeper()) as keeper:
        for part in (part for part in IN_THE_LAB if part.__name__ in chosen):
            keeper.prepare()
            lab = keeper.clean_lab()
            try:
                yield part.__name__, part(Rig(lab, random.Random(seed)), moves)
            except Exception:
                print(*lab.evidence().values(), sep="\n")
                raise
    if "host" in chosen:
        with host_lock(alone=True):  # another's lab would spoil the times
            yield "host", host.measure()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="run these parts")
    parser.add_argument("--moves", type=int, default=16, help="for each measure of a stall")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--into", type=Path, default=Path("build"), help="for the samples and plot")
    options = parser.parse_args()
    options.into.mkdir(parents=True, exist_ok=True)
    results = {}
    for name, found in measure(options.only, options.moves, options.seed):
        results[name] = found
        (options.into / "benchmark.json").write_text(json.dumps(results))
        say(f"measured {name}: {len(results)} of {len(set(options.only))} parts")
    report.show(results)
    report.plot(results, options.into / "benchmark.png")


if __name__ == "__main__":
    main()
