"""What guestinit costs a guest in the lab while nothing moves."""

import json
import re
import time

from tests.images.built import DEB, FORGET_THE_CHECKOUT

VOLUMES = 10
FOLLOWED, FOLLOWED_SERVERS = 200, 4
RESCUED = 100
IDLE = 180  # seconds
ROUNDS = 5
STATE = "/run/guestinit /var/lib/guestinit"
BOOT_MODULES = "guestinit.cli, guestinit.brands.kvm"
EMPTY = "Package: empty\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n"
FIO = "fio --output-format=json --filename=fio --size=16m --direct=1 --time_based --runtime=2"
WORKLOADS = {"throughput": "--rw=write --bs=256k", "latency": "--rw=randread --bs=4k"}


def fio(rig, _):
    """MiB/s written and ms for a read, in turns on a stock mount and a redirected one."""
    lab, volume = rig.lab, rig.add()
    lab.mount(lab.server().export().source, "/mnt/stock")
    rig.start(writers=False)
    rig.announce(volume, volume.server.add_address())
    lab.daemon.refresh()
    rig.arrived(volume)
    assert rig.status(volume)["redirected_from"]
    found = {side: {name: [] for name in WORKLOADS} for side in ("stock", "data")}
    for number in range(ROUNDS):
        for side in sorted(found, reverse=number % 2):
            jobs = " ".join(f"--name={name} --stonewall {how}" for name, how in WORKLOADS.items())
            writing, reading = json.loads(lab.run(f"cd /mnt/{side}; {FIO} {jobs}").stdout)["jobs"]
            found[side]["throughput"].append(writing["write"]["bw"] / 1024)
            found[side]["latency"].append(reading["read"]["lat_ns"]["mean"] / 1e6)
    return found


def idle(rig, _):
    for number in range(VOLUMES):
        server = rig.add(f"idle{number}", named=True).server
    rig.start(writers=False)
    return watch(rig.lab, server, IDLE)


def following(rig, _):
    """Others' mounts of a few servers: one of each, and then many, each with a superblock."""
    lab, found = rig.lab, {}
    servers = [lab.server().export().server for _ in range(FOLLOWED_SERVERS)]
    for number, server in enumerate(servers):
        lab.dns.set(f"files{number}.example.test", server.address)
        server.run(f"cd /exports/data; for n in $(seq 0 {FOLLOWED}); do mkdir $n; : >$n/file; done")
    lab.configure("follow.enabled = true\n")
    lab.daemon.start()

    def ready():
        return sum(volume["ready"] for volume in lab.daemon.published()["volumes"])

    for count in (FOLLOWED_SERVERS, FOLLOWED):
        for number in range(len(lab.mounts()), count):
            source = f"files{number % FOLLOWED_SERVERS}.example.test:/exports/data/{number}"
            lab.mount(source, f"/mnt/{number}", f"nosharecache,vers={3 + number % 2}")
        lab.wait_until(lambda count=count: ready() == count, ready, 300)
        found[str(count)] = watch(lab, servers[-1], IDLE // 3)
    return found


def watch(lab, server, seconds):
    """Memory at its most, and requests a minute, once start-up is over."""
    time.sleep(15)
    # The kernel renews its version 4 lease too, so the count is of guestinit's own ports.
    server.run(["nft", "table ip probes { chain input { type filter hook input priority 0; "
                "tcp sport 640-663 tcp flags & psh == psh counter; }; }"])  # fmt: skip
    fetches, queries = len(lab.metadata.requests), len(lab.dns.queries())
    sizes = []
    for _ in range(seconds // 5):
        time.sleep(5)
        sizes.append(lab.daemon.footprint()["KiB"] / 1024)
    probes = re.search(r"packets (\d+)", server.run("nft list table ip probes").stdout)[1]
    server.run("nft delete table ip probes")
    counts = {
        "fetches": lab.metadata.requests[fetches:].count("guestinit:volumes"),
        "queries": len(lab.dns.queries()) - queries,
        "probes": int(probes),
    }
    return {"memory": max(sizes), **{name: count * 60 / seconds for name, count in counts.items()}}


def rescue(rig, _, rounds=ROUNDS):
    """Seconds for `move` with no daemon: of one hung mount, and of many, each with a superblock."""
    lab, server = rig.lab, rig.lab.server().export().server
    server.run(f"cd /exports/data; mkdir $(seq {RESCUED})")
    found = {"python": [], "one": [], "many": []}

    for name, count in [("one", 1), ("many", RESCUED)] * rounds:
        old = server.address
        mount = f"mount --mkdir -i -t nfs -o nosharecache,vers=4.2,addr={old} {old}:/exports/data"
        lab.run(f"for n in $(seq {count}); do {mount}/$n /mnt/$n; done", timeout=300)
        found[name].append(rig.timed(f"guestinit move {old} {server.move()}"))
        found["python"].append(rig.timed("python3 -c pass"))
        # Or the next round would find notes of the server, and the gate loaded.
        lab.run(f"umount -a -i -t nfs,nfs4; guestinit clean; rm -rf {STATE}", timeout=300)
    return found


def boot(rig, _):
    """Seconds for each command, on a guest that has neither mounts nor state."""
    lab = rig.lab
    volumes = [rig.add(f"boot{number}") for number in range(VOLUMES)]
    first = volumes[0]
    commands = {
        "mount": (1, f"mount --mkdir -t nfs {first.export.source} {first.mountpoint}"),
        "python": (0, "python3 -c pass"),
        "imports": (0, f"python3 -c 'import {BOOT_MODULES}'"),
        "one": (1, "guestinit boot"),
        "ten": (VOLUMES, "guestinit boot"),
    }
    found = {name: [] for name in commands}
    for _ in range(1 + ROUNDS):
        for name, (count, command) in commands.items():
            lab.publish(*(volume.entry for volume in volumes[:count]))
            found[name].append(rig.timed(command))
            assert len(lab.mounts()) == count
            lab.run(f"umount -a -i -t nfs,nfs4; rm -rf {STATE}")
    return {name: times[1:] for name, times in found.items()}  # the first round warms the caches


def attach(rig, _):
    """Seconds for the command with the daemon running, as one address after another is added."""
    rig.lab.configure("addresses.enabled = true")
    rig.lab.daemon.start()
    addresses = [rig.lab.network.fresh_address() for _ in range(VOLUMES)]
    return {"times": [rig.timed(f"guestinit address attach {each}/24") for each in addresses]}


def install(rig, _):
    """Seconds for apt-get, with the libraries there already, and for a package that is empty."""
    lab, found = rig.lab, {"empty": [], "guestinit": []}
    lab.spoiled = True
    lab.write("/tmp/guestinit.deb", DEB.read_bytes())
    lab.write("/tmp/empty/DEBIAN/control", EMPTY)
    lab.run(FORGET_THE_CHECKOUT + "dpkg-deb --build /tmp/empty")
    for name in [*found] * 2:
        found[name].append(rig.timed(f"apt-get install -y /tmp/{name}.deb"))
        lab.run(f"apt-get purge -y {name}", timeout=300)
    return found
