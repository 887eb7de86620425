"""How long a writer waits when guestinit follows its volume."""

import time
from dataclasses import replace
from functools import partial

from tests.bench.rig import LOOK_EVERY, Move
from tests.lab.scenario import Scenario

SHORT_OUTAGE = 3
CROWD, CROWD_ROUNDS = 50, 5
# The design's gap between looks after so long a silence: by DNS, and by metadata.
GAPS = {60: (4, 15), 600: (4, 60)}


def one_at_a_time(rig, moves, named, before=lambda name: None):
    rig.pair(named)
    rig.start_traced(pause=0.05)
    stalls, stages = [], []
    for number in range(moves):
        rig.refill_budget()
        before(rig.volumes[number % 2].host)
        # Polling starts with the silence, so a fixed outage would always meet it in one phase.
        (move,) = rig.move_after(SHORT_OUTAGE + rig.random.random(), [rig.volumes[number % 2]])
        stalls.append(rig.stall(move))
        stages.append(rig.stages(move))
        time.sleep(rig.random.random() / 2)
    return {"stalls": stalls, "stages": stages, "records": rig.verify()}


def by_dns(rig, moves):
    return one_at_a_time(rig, moves, named=True)


def by_metadata(rig, moves):
    return one_at_a_time(rig, moves, named=False)


def behind_a_cache(rig, moves):
    """Each outage begins just after the cache has been filled, which is its worst."""
    rig.lab.dns.put_a_cache_in_front()
    return one_at_a_time(rig, moves, named=True, before=rig.lab.dns.refill_cache)


def without_outage(rig, moves, is_listed):
    """The writer's longest gap when its address goes, with the new one served and published."""
    rig.pair(named=True)
    rig.start(writers=False)
    rig.write(pause=0.05)
    gaps = []
    for number in range(moves):
        volume = rig.volumes[number % 2]
        rig.refill_budget()
        old, new = volume.server.address, volume.server.add_address()
        rig.announce(volume, old, new)
        if is_listed:
            rig.lab.daemon.refresh()
        time.sleep(1 + rig.random.random())
        if not is_listed:
            rig.announce(volume, new)
        began = rig.lab.now()
        volume.server.set_addresses([new])
        rig.stall(Move(volume, began, rig.lab.now()))
        gaps.append(volume.writer.longest_gap(since=began))
        rig.arrived(volume)
    return {"stalls": gaps, "records": rig.verify()}


def cut_over(rig, moves):
    return without_outage(rig, moves, is_listed=False)


def stand_by(rig, moves):
    return without_outage(rig, moves, is_listed=True)


def returns(rig, moves):
    """The server is back at its own address, under guestinit's mount and a stock one."""
    rig.pair(named=True)
    rig.start(writers=False)
    stock = Scenario(rig.lab).add("stock")
    rig.publish()
    rig.lab.mount(stock.export.source, stock.mountpoint)
    rig.write(*rig.volumes, stock, pause=0.05)
    found = {"stalls": [], "stock": []}
    for number in range(moves):
        rig.refill_budget()
        volumes = {"stalls": rig.volumes[number % 2], "stock": stock}
        addresses = {side: volume.server.addresses for side, volume in volumes.items()}
        for volume in volumes.values():
            volume.server.set_addresses([])
        time.sleep(SHORT_OUTAGE + rig.random.random())
        made = {}
        for side, volume in volumes.items():
            made[side] = Move(volume, 0, rig.lab.now())
            volume.server.set_addresses(addresses[side])
        for side, move in made.items():
            found[side].append(rig.stall(move))
    return {**found, "records": rig.verify()}


def planned(rig, moves):
    """The writer's longest gap. `refresh` spares the wait for a TTL, during which it writes."""
    rig.pair(named=True)
    rig.start(writers=False)
    rig.write(pause=0.02)
    rig.volumes[1].writer.toggle_lock()  # or the move would wait for it
    gaps = []
    for number in range(moves):
        volume = rig.volumes[number % 2]
        rig.announce(volume, volume.server.add_address(subnet=rig.random.choice(["main", "other"])))
        time.sleep(rig.random.random())
        began = rig.lab.now()
        rig.lab.daemon.refresh()
        rig.arrived(volume)
        gaps.append(volume.writer.longest_gap(since=began))
        volume.server.set_addresses([volume.server.address])
    rig.volumes[1].writer.toggle_lock()
    return {"stalls": gaps, "records": rig.verify()}


def planned_when_busy(rig, moves):
    """The longest gap of four writers that never rest, on each version and by each strategy."""
    gaps = {}
    volumes = rig.add("3", "vers=3", named=True), rig.add("4.2", "vers=4.2", named=True)
    rig.start(writers=False)
    for strategy in ("repoint", "redirect"):
        rig.lab.configure(f'strategy = "{strategy}"')
        rig.lab.daemon.restart()
        for volume in volumes:
            names = [f"{strategy}{number}" for number in range(4)]
            writers = [
                rig.lab.writer(volume.mountpoint, name=n, pause=0, lock=False) for n in names
            ]
            found = gaps[f"{volume.name} by {strategy}"] = []
            for _ in range(moves):
                rig.refill_budget()
                began = rig.lab.now()
                rig.announce(volume, volume.server.add_address())
                rig.lab.daemon.refresh()
                rig.arrived(volume)
                for writer in writers:
                    writer.wait_for_progress(timeout=90)
                found.append(max(writer.longest_gap(since=began) for writer in writers))
                volume.server.set_addresses([volume.server.address])
            for writer in writers:
                writer.verify(volume.export)
    return gaps


def network_arrives(rig, moves):
    """From the guest joining a network, to a write on a volume that had already moved there."""
    lab, stalls = rig.lab, []
    rig.pair(named=True)
    rig.start()
    for number in range(moves):
        volume = rig.volumes[number % 2]
        away = rig.move(volume, subnet="second")
        lab.daemon.refresh()
        assert f"{away}: no route" in lab.wait_for(volume.name, "unreachable")["reason"]
        time.sleep(rig.random.random())
        lab.network.plug(1, "eth1")
        joining = lab.now()
        lab.network.configure("eth1")
        stalls.append(rig.stall(Move(volume, joining, joining)))
        rig.announce(volume, volume.server.add_address())
        lab.daemon.refresh()
        rig.arrived(volume)
        lab.network.remove_second()
    return {"stalls": stalls, "records": rig.verify()}


def reload(rig, moves):
    """The writer's longest gap when the firewall is flushed under its redirect."""
    rig.lab.configure('strategy = "redirect"')
    volume, gaps = rig.alone("v4", "vers=4.2", named=True), []
    rig.start(writers=False)
    rig.write(pause=0.05)
    rig.move(volume)
    rig.arrived(volume)
    for _ in range(moves):
        time.sleep(1 + rig.random.random())
        began = rig.lab.now()
        rig.lab.run("nft flush ruleset")
        rig.stall(Move(volume, began, rig.lab.now()))
        gaps.append(volume.writer.longest_gap(since=began))
    return {"stalls": gaps, "records": rig.verify()}


def has_moved(rig, times):
    return all(v["moves"] >= times and v["ready"] for v in rig.lab.daemon.published()["volumes"])


def all_at_once(rig, movers):
    """The last writer's stall, and guestinit's CPU time until it reports every move done."""
    rig.start_traced(pause=2)
    found = {"stalls": [], "stages": [], "cpu": []}
    for number in range(1, CROWD_ROUNDS + 1):
        rig.refill_budget()
        move, *_ = rig.move_after(SHORT_OUTAGE + rig.random.random(), movers)
        before = rig.lab.daemon.cpu_seconds()
        rig.lab.wait_until(partial(has_moved, rig, number), timeout=120, every=LOOK_EVERY)
        found["cpu"].append(rig.lab.daemon.cpu_seconds() - before)
        last = max((replace(move, volume=volume) for volume in rig.volumes), key=rig.stall)
        found["stalls"].append(rig.stall(last))
        found["stages"].append(rig.stages(last))
    return {**found, "records": rig.verify()}


def many_named(rig, _):
    return all_at_once(rig, rig.crowd(CROWD, "crowd", named=True))


def many_listed(rig, _):
    return all_at_once(rig, rig.crowd(CROWD, "listed", named=False))


def one_server(rig, _):
    (first,) = rig.crowd(1, "first", named=True)
    for number in range(1, CROWD):
        export = first.server.export(f"/exports/{number}")
        rig.add(f"more{number}", first.options, export).host = first.host
    rig.publish()
    return all_at_once(rig, [first])


def after_outage(rig, moves, outage):
    """Each source has `moves` volumes, published one by one over one gap between looks."""
    by_source = {
        "dns": rig.crowd(moves - 1, "dns", named=True),
        "metadata": rig.crowd(moves, "metadata", named=False),
    }
    by_source["dns"].append(rig.alone("v4", "vers=4.2", named=True))
    rig.start(writers=False)
    rig.write(pause=2)
    rig.refill_budget()
    made = rig.move_over(outage, max(GAPS[outage]), rig.volumes)
    stalls = {
        source: [rig.stall(move) for move in made if move.volume in volumes]
        for source, volumes in by_source.items()
    }
    for volume in rig.volumes:  # the status tells of stranded locks only once it shows the move
        rig.lab.wait_for(volume.name, address=rig.addresses[volume.name])
    return {**stalls, "records": rig.verify()}


def after_a_minute(rig, moves):
    return after_outage(rig, moves, 60)


def after_ten_minutes(rig, moves):
    return after_outage(rig, moves, 600)
