"""`make bench`: measures guestinit beside the alternatives. See docs/benchmark.md."""

import argparse
import json
import random
import sys
import traceback
from contextlib import closing
from pathlib import Path

from tests.bench import against, alternatives, busy, costs, host, limit, relay, report, stalls
from tests.bench.rig import Rig
from tests.lab.machine import host_lock
from tests.lab.plugin import Keeper
from tests.lab.waiting import say

# The crowds come last, so that nothing they leave in the guest can slow the single moves.
IN_THE_LAB = [
    limit.by_hand,
    *(stalls.by_dns, stalls.by_metadata, stalls.planned, stalls.planned_when_busy),
    *(stalls.behind_a_cache, stalls.cut_over, stalls.stand_by, stalls.returns),
    *(stalls.network_arrives, stalls.reload, relay.relay),
    *(costs.fio, costs.boot, costs.idle, costs.following, alternatives.alternatives),
    *(costs.rescue, costs.attach, costs.install),
    *(stalls.after_a_minute, stalls.after_ten_minutes, stalls.one_server),
    *(stalls.many_named, stalls.many_listed, busy.busy),
    *(busy.very_busy, busy.folders, busy.restarted),
]
PARTS = [*(part.__name__ for part in IN_THE_LAB), "host"]
# In each of these, one running server changes its address.
SHORT = ["cut_over", "stand_by", "by_dns", "planned", "planned_when_busy", "busy"]
COMPARED = [*SHORT, "by_metadata", "behind_a_cache", "network_arrives", "relay", "very_busy"]
COMPARED += ["after_a_minute", "one_server", "many_named", "many_listed"]


def measure(chosen, moves, seed):
    """Yields each part's name and results. One that fails is left out, and the rest go on."""
    with closing(Keeper()) as keeper:
        for part in (part for part in IN_THE_LAB if part.__name__ in chosen):
            keeper.prepare()
            lab = keeper.clean_lab()
            try:
                yield part.__name__, part(Rig(lab, random.Random(seed)), moves)
            except Exception:
                print(*lab.evidence().values(), traceback.format_exc(), sep="\n")
                lab.spoiled = True
    if "host" in chosen:
        with host_lock(alone=True):  # another's lab would spoil the times
            yield "host", host.measure()


def compare(options):
    chosen = options.only or (SHORT if options.short else COMPARED)
    parts, pauses = [part for part in IN_THE_LAB if part.__name__ in chosen], {}
    for pauses in against.measure(parts, options.against, options.moves, options.seed):
        (options.into / "against.json").write_text(json.dumps(pauses))
    against.show(pauses, options.against)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, help="run these parts")
    parser.add_argument("--moves", type=int, help="for each measure of a stall (default: 16)")
    parser.add_argument("--against", metavar="COMMIT", help="compare pauses with this commit's")
    parser.add_argument("--short", action="store_true", help="the commonest moves, 8 of each")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--into", type=Path, default=Path("build"), help="for the samples and plot")
    options = parser.parse_args()
    options.into.mkdir(parents=True, exist_ok=True)
    options.moves = options.moves or (8 if options.short else 16)
    if options.against:
        return compare(options)
    results, chosen = {}, options.only or (SHORT if options.short else PARTS)
    for name, found in measure(chosen, options.moves, options.seed):
        results[name] = found
        (options.into / "benchmark.json").write_text(json.dumps(results))
        say(f"measured {name}: {len(results)} of {len(set(chosen))} parts")
    report.show(results)
    report.plot(results, options.into / "benchmark.png")
    failed = sorted({*chosen} - results.keys())
    return f"These parts failed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
