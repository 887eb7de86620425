"""Prints the figures of docs/budget.md, and draws its plot."""

import argparse
import math
from functools import cache, partial

from tests.fleet.guests import Guestinit, Poller, dns_bound
from tests.fleet.world import SCENARIOS, THROUGH_CLOUDAPI, World

DESIGNS = {
    "**guestinit**": Guestinit,
    "on boot only": partial(Poller, math.inf),
    "poll 1 s": partial(Poller, 1),
    "poll 60 s": partial(Poller, 60),
}
SAMPLE = 1000  # the simpler designs are run at this size at most, and their load is multiplied
PLOTTED = ("boot", "reboots", "move", "outage")


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def heading(*cells):
    row(*cells)
    row(*["---"] * len(cells))


@cache
def simulate(key, name, size):
    return World(SCENARIOS[key], DESIGNS[name], size)


def load(world, service, size):
    return " / ".join(f"{each * size / world.size:,.0f}" for each in world.load(service))


def recovery(world):
    if not (world.scenario.moved_in or world.scenario.outage[1]):
        return ""
    median, slowest = world.recovery()
    if median == math.inf:
        return "never"
    return f"{median:.1f} / " + ("later" if slowest == math.inf else f"{slowest:.1f}")


def compare(size):
    print(f"\n{size:,} guests:\n")
    heading("Scenario", "Design", "Metadata", "DNS", "Own servers", "Fetches", "Recovery")
    for key, scenario in SCENARIOS.items():
        for index, (name, design) in enumerate(DESIGNS.items()):
            world = simulate(key, name, size if design is Guestinit else min(size, SAMPLE))
            loads = [load(world, service, size) for service in ("metadata", "dns", "authority")]
            fetches = f"{world.fetches_per_guest_minute():.2f}"
            row("" if index else scenario.title, name, *loads, fetches, recovery(world))


def bound(size):
    world = simulate("lost", "**guestinit**", size)
    start, end = world.scenario.window
    most, allowed = max(world.queries.values()), dns_bound(end - start)
    print(f"\nAt most {most} DNS queries a guest in {end - start} s, of {allowed:.0f} allowed.")


def size_cloudapi():
    print("\nThrough CloudAPI:\n")
    heading("Guests", "Peak requests a second", "Throttled", "Recovery")
    for size in (30, 100, 300, 1000, 10000):
        world = World(THROUGH_CLOUDAPI, Guestinit, size)
        share = world.throttled / sum(world.requests["cloudapi"].values())
        row(f"{size:,}", f"{world.load('cloudapi')[0]:,}", f"{share:.0%}", recovery(world))


def plot(size, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5.5), layout="constrained")
    for axes, key in zip(figure.subplots(2, 2, sharey=True).flat, PLOTTED):
        seconds = range(200 if key in ("move", "outage") else 0, SCENARIOS[key].window[1])
        for name, colour in zip(reversed(DESIGNS), ("#E69F00", "#999999", "#009E73", "#0050A0")):
            counts = [simulate(key, name, size).requests["metadata"][at] for at in seconds]
            axes.plot(seconds, counts, color=colour, linewidth=1, label=name.strip("*"))
        axes.set(title=SCENARIOS[key].title, yscale="symlog", xlabel="seconds", ylim=(0, size * 8))
    figure.supylabel(f"metadata requests a second, {size:,} guests")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=85)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fleet", description=__doc__)
    parser.add_argument("--guests", type=int, nargs="*", default=[10000])
    parser.add_argument("--plot", metavar="PNG", help=f"of {SAMPLE:,} guests")
    arguments = parser.parse_args()
    for size in arguments.guests:
        compare(size)
        bound(size)
    if arguments.plot:
        plot(SAMPLE, arguments.plot)
    size_cloudapi()


if __name__ == "__main__":
    main()
