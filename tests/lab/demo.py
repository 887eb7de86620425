"""`make demo`: two mounts, one stock and one guestinit's, as their servers restart and move.
The stock one hangs, until `guestinit move` frees it.
"""

import sys
import time

from tests.lab.image import ensure_image
from tests.lab.inside.writer import UNSYNCED, record
from tests.lab.lab import Lab
from tests.lab.machine import host_lock
from tests.lab.servers import GRACE
from tests.lab.waiting import LabError

NAMES = ("stock", "guestinit")
WATCH, TO_THE_RESCUE = GRACE + 6, 50  # seconds after the move


def step(text):
    print(f"\n== {text}", flush=True)


def row(label, cells):
    print(f"   {label:<24}" + "".join(f"{cell:<28}" for cell in cells).rstrip(), flush=True)


def watch(lab, writers, seconds):
    for _ in range(seconds):
        time.sleep(1)
        cells = []
        for writer in writers:
            syncs = writer.syncs()
            idle = lab.now() - syncs[-1]
            cells.append(f"{len(syncs):>4}  " + ("writing" if idle < 1 else f"hung {idle:.0f} s"))
        row("records synced", cells)


def show(lab):
    step("Starting two NFS servers (Ganesha), each with a name in DNS")
    exports = [lab.server("ganesha").export() for _ in NAMES]
    hosts = [f"{name}.example.test" for name in NAMES]
    for host, export in zip(hosts, exports):
        lab.dns.set(host, export.server.address)
        print(f"   {host} is {export.server.address}")

    step("Mounting both by name: one with mount(8), one by guestinit from the metadata")
    lab.mount(exports[0].at(hosts[0]), "/mnt/stock")
    lab.publish({"name": "data", "nfsvolume": exports[1].at(hosts[1]), "mountpoint": "/mnt/data"})
    lab.daemon.start()
    lab.wait_for("data")

    step("On each, a process locks a file and appends to it, with unsynced bytes in another")
    writers = stock, followed = lab.writer("/mnt/stock"), lab.writer("/mnt/data")
    row("", NAMES)
    watch(lab, writers, 3)

    home = exports[0].server.address
    step("Both servers restart at new addresses, as Triton's do, and DNS is updated")
    print(f"   They forget every lock, get a new fsid, and allow {GRACE} s for reclaims.")
    print(f"   The stock mount's allows {TO_THE_RESCUE} s, for the last step.")
    exports[0].server.grace_period = TO_THE_RESCUE
    for host, export in zip(hosts, exports):
        export.server.restart(move=True, new_fsid=True)
        lab.dns.set(host, export.server.address)
        print(f"   {host} is now {export.server.address}")
    moved = lab.now()
    watch(lab, writers, WATCH)
    followed.wait_for_progress()
    locked = not exports[1].rival_can_lock(followed.name)

    step("Asking both writers to finish, then reading the servers' own disks")
    stock.ask_to_stop()
    followed.verify(exports[1])
    row("", NAMES)
    row("writer", ["still hung" if w.process.running() else "finished" for w in writers])
    row("errors", [len(w.errors()) for w in writers])
    row("records since the move", [sum(t > moved for t in w.syncs()) for w in writers])
    row("records on disk", [len(e.read_bytes("records")) // len(record(0)) for e in exports])
    unsynced = [len(e.read_bytes("records.unsynced")) for e in exports]
    row("unsynced bytes on disk", [f"{count:,} of {len(UNSYNCED):,}" for count in unsynced])
    print(
        f"\nWith guestinit the writer paused for {followed.longest_gap():.1f} s, "
        f"{'kept' if locked else 'LOST'} its lock, and every byte on the disk matches."
    )

    step("guestinit status")
    print(lab.guestinit("status").stdout, end="")

    step(f"Freeing the stock mount: guestinit move {home} {hosts[0]} --same-disk")
    lab.daemon.stop()
    print("   The daemon is stopped, and nothing was noted of this mount.")
    print("   Its server has restarted, so --same-disk says that it is no restored snapshot.")
    print(lab.guestinit("move", home, hosts[0], "--same-disk", check=True).stdout, end="")
    print("\nIts writer finishes once the server's grace period is over...", flush=True)
    stock.verify(exports[0])
    print("It has, with no error, and every byte on the disk matches.")
    return locked


def main():
    with host_lock():
        image = ensure_image()
        step("Booting a Debian guest in QEMU, with no network card")
        lab = Lab(image)
        try:
            return 0 if show(lab) else 1
        except (AssertionError, LabError, TimeoutError) as error:
            print(f"\nThe demo failed: {error}\n{lab.daemon.log()}", file=sys.stderr)
            return 1
        finally:
            lab.close()


if __name__ == "__main__":
    sys.exit(main())
