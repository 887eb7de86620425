"""The same moves without guestinit."""

import time

from tests.bench.stalls import SHORT_OUTAGE

POLL = 60
BASELINE = "/opt/lab/tests/lab/inside/baseline.py"


def mount_by_name(lab, volume):
    lab.mount(volume.export.at(volume.host), volume.mountpoint, volume.options or "defaults")


def mount_by_autofs(lab, volume):
    lab.write("/etc/auto.master", "/- /etc/auto.bench\n")
    lab.write("/etc/auto.bench", f"{volume.mountpoint} {volume.export.at(volume.host)}\n")
    lab.run("systemctl start autofs")


def mount_by_systemd(lab, volume):
    source = volume.export.at(volume.host)
    lab.write("/etc/fstab", f"{source} {volume.mountpoint} nfs noauto,x-systemd.automount\n")
    lab.run(f"systemctl daemon-reload; systemctl start mnt-{volume.name}.automount")


STOCK = {"stock": mount_by_name, "autofs": mount_by_autofs, "systemd": mount_by_systemd}


def alternatives(rig, moves):
    """The baseline's stalls, and each stock way's: None if it is still hung at the end."""
    lab = rig.lab
    lab.spoiled = True  # by automounts, and by mounts that stay hung
    stock = [rig.add(name, named=True) for name in STOCK]
    for volume in stock:
        rig.addresses[volume.name] = volume.server.address
        STOCK[volume.name](lab, volume)
    polled = rig.crowd(moves, "polled", named=True)
    for volume in polled:
        mount_by_name(lab, volume)
    rig.write(pause=1)
    assert len(lab.mounts()) == len(rig.volumes)
    poller = lab.spawn(["exec", "python3", BASELINE, POLL, *(volume.host for volume in polled)])
    lab.wait_until(lambda: "ready" in poller.output(), poller.output)

    hung = rig.move_after(SHORT_OUTAGE, stock)
    stalls = [rig.stall(move, 3 * POLL) for move in rig.move_over(SHORT_OUTAGE, POLL, polled)]
    time.sleep(POLL / 6)
    resumed = {
        move.volume.name: next(
            (at - move.published for at in move.volume.writer.syncs() if at > move.published), None
        )
        for move in hung
    }
    return {"stalls": stalls, "stock": resumed, "watched": lab.now() - hung[0].published}
