"""The benchmark's tables and plot. A part that was not run leaves its rows out."""

from statistics import median

from tests.bench.costs import RESCUED
from tests.bench.stalls import CROWD

STAGES = ("noticing", "asking", "verifying", "moving")
STOCK = {"stock": "A stock mount by name", "autofs": "autofs", "systemd": "A systemd automount"}
BUSY = {"busy": "10 busy volumes", "very_busy": "100 busy volumes", "folders": "100 busy folders"}
LIMIT = "A repoint by hand"
STALLS = {
    LIMIT: ("by_hand", "stalls"),
    "Of that, the kernel's own reconnect": ("by_hand", "kernel"),
    "Cut-over, no outage": ("cut_over", "stalls"),
    "To a listed stand-by": ("stand_by", "stalls"),
    "By DNS, after 3 s": ("by_dns", "stalls"),
    "By DNS, after 3 s, behind a cache": ("behind_a_cache", "stalls"),
    "By metadata, after 3 s": ("by_metadata", "stalls"),
    "By DNS, after 60 s": ("after_a_minute", "dns"),
    "By metadata, after 60 s": ("after_a_minute", "metadata"),
    "By DNS, after 10 min": ("after_ten_minutes", "dns"),
    "By metadata, after 10 min": ("after_ten_minutes", "metadata"),
    "Back at its address after 3 s": ("returns", "stalls"),
    "Back at its address after 3 s: a stock mount": ("returns", "stock"),
    "10 volumes, 200 files, 100 processes": ("busy", "stalls"),
    **{
        f"{title}{where}": (part, key)
        for part, title in [
            ("very_busy", "100 volumes, 2,000 files, 1,000 processes"),
            ("folders", "The same in 100 folders of one export"),
            ("restarted", "100 busy volumes of a server that has restarted"),
        ]
        for key, where in [("stalls", ""), ("one core", ", on one core")]
    },
    "Planned": ("planned", "stalls"),
    **{
        f"Planned, never idle: {way}": ("planned_when_busy", way)
        for way in ("3 by repoint", "4.2 by repoint", "3 by redirect", "4.2 by redirect")
    },
    "Version 4.0 by repoint": ("relay", "repoint"),
    "Version 4.0 by a zone's relay": ("relay", "relay"),
    "A firewall flush under a redirect": ("reload", "stalls"),
    "Once its network arrives": ("network_arrives", "stalls"),
    f"The last of {CROWD} volumes on one server": ("one_server", "stalls"),
    f"The last of {CROWD} addresses, by DNS": ("many_named", "stalls"),
    f"The last of {CROWD} addresses, by metadata": ("many_listed", "stalls"),
    "Baseline: poll and DNAT": ("alternatives", "stalls"),
}


def table(heading, rows):
    for cells in (heading, ["---"] * len(heading), *rows):
        print("| " + " | ".join(map(str, cells)) + " |")
    print()


def samples(results):
    return {title: results[part][key] for title, (part, key) in STALLS.items() if part in results}


def stall_rows(results):
    baseline, limit = results.get("alternatives"), median(samples(results).get(LIMIT, [0]))
    for title, stalls in samples(results).items():
        times = median(stalls), max(stalls)
        over = [f"{each / limit:.1f}" if limit else "" for each in times]
        under = f"{median(baseline['stalls']) / median(stalls):.1f}" if baseline else ""
        yield title, len(stalls), *(f"{each:.2f} s" for each in times), *over, under
    for name, stall in baseline["stock"].items() if baseline else ():
        shown = f"{stall:.2f} s" if stall else f"still hung after {baseline['watched']:.0f} s"
        yield STOCK[name], 1, shown, "", "", "", ""


def stage_rows(results):
    for title, (part, key) in STALLS.items():
        if key == "stalls" and (moves := results.get(part, {}).get("stages")):
            yield title, *(f"{median(move[stage] for move in moves):.2f} s" for stage in STAGES)


def spread(values, unit):
    return f"{median(values):.3g} {unit} ({min(values):.3g} to {max(values):.3g})"


def cost_rows(results):
    if records := sum(part.get("records", 0) for part in results.values()):
        # A part that finds a lost byte or an error raises, and so has no results.
        yield "Bytes lost, writer errors", f"none in {records:,} synced records"
    if fio := results.get("fio"):
        for name, unit in [("throughput", "MiB/s"), ("latency", "ms")]:
            ours, stock = fio["data"][name], fio["stock"][name]
            ratio = f"{median(ours) / median(stock):.2f} times a stock mount's"
            yield (
                f"fio {name}, redirected",
                f"{ratio}: {spread(ours, unit)} against {spread(stock, unit)}",
            )
    if relay := results.get("relay"):
        ours, direct = relay["throughput"]["data"], relay["throughput"]["direct"]
        ratio = f"{median(ours) / median(direct):.2f} times a direct mount's"
        yield (
            "Relayed writes",
            f"{ratio}: {spread(ours, 'MiB/s')} against {spread(direct, 'MiB/s')}",
        )
        yield "The relay's memory, at its most", f"{relay['memory']:.1f} MiB"
    for part, source in [("many_named", "DNS"), ("many_listed", "metadata")]:
        if crowd := results.get(part):
            yield f"CPU time to move {CROWD} addresses by {source}", f"{median(crowd['cpu']):.1f} s"
    for part, what in BUSY.items():
        if part in results:
            yield f"Memory after moving {what}", f"{results[part]['memory']:.1f} MiB"
            for command, times in results[part]["commands"].items():
                yield f"`{command}`, {what}", spread(times, "s")
    if idle := results.get("idle"):
        yield "Resident memory", f"{idle['memory']:.1f} MiB"
        yield "Metadata fetches a minute", f"{idle['fetches']:.2f}"
        yield "DNS queries a minute", f"{idle['queries']:.1f}"
        yield "Probes of each server a minute", f"{idle['probes']:.1f}"
    for count, idle in results.get("following", {}).items():
        a_minute = f"{idle['queries']:.0f} DNS queries, {idle['probes']:.0f} probes of each server"
        yield f"Following {count} mounts", f"{idle['memory']:.1f} MiB; a minute: {a_minute}"
    if host := results.get("host"):
        for by, share in host["cpu"].items():
            yield f"Idle CPU, {by}", f"{share:.3%} of a core"
        status, bare = median(host["status"]), median(host["python"])
        yield "`status`", f"{status * 1000:.0f} ms, {status / bare:.1f} times a bare Python's start"
    if rescue := results.get("rescue"):
        python, one, many = map(median, rescue.values())
        yield "`move`, one mount", f"{one:.2f} s, {one - python:.2f} s over Python's start"
        yield f"`move`, {RESCUED} mounts", f"{many:.2f} s, {many / one:.2f} times one"
    if attach := results.get("attach"):
        first, *_, last = attach["times"]
        yield "`address attach`", f"{first:.2f} s for the first, {last:.2f} s for the tenth"
    if install := results.get("install"):
        empty, ours = map(median, install.values())
        yield "Installing the deb", f"{ours:.1f} s, {ours / empty:.1f} times an empty one"
    if boot := results.get("boot"):
        mount, python, imports, one, ten = map(median, boot.values())
        yield "`boot`, one volume", f"{one:.2f} s, {one - mount:.2f} s over a plain `mount`"
        yield "Of that, Python's start; imports", f"{python:.2f} s; {imports - python:.2f} s"
        yield "`boot`, ten volumes", f"{ten:.2f} s, {ten / one:.2f} times one"


def show(results):
    ratios = "Median / limit", "Worst / limit", "Baseline / median"
    table(("Stall", "Moves", "Median", "Worst", *ratios), stall_rows(results))
    table(("Median", *map(str.capitalize, STAGES)), stage_rows(results))
    table(("Cost", "Measured"), cost_rows(results))


def plot(results, path):
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    figure = Figure(figsize=(9, 7.5), layout="constrained")
    axes = figure.subplots()
    for title, stalls in samples(results).items():
        colour = "#E69F00" if title.startswith("Baseline") else "#0050A0"
        axes.plot(stalls, [title] * len(stalls), "o", color=colour, alpha=0.4)
        axes.plot(median(stalls), title, "|", color="black", markersize=18)
    baseline = results.get("alternatives", {})
    for name, stall in baseline.get("stock", {}).items():
        title = STOCK[name] + ("" if stall else " (still hung)")
        axes.plot(stall or baseline["watched"], title, "o" if stall else ">", color="#999999")
    axes.set(xscale="log", xlabel="seconds of stall: a dot for each move, a bar at the median")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.grid(axis="x", alpha=0.3)
    figure.savefig(path, dpi=85)
