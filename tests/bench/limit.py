"""The limit: a stock mount that is repointed by hand, at the instant of its move."""

from tests.bench.rig import Move
from tests.bench.stalls import SHORT_OUTAGE

# It prints the time at which it begins to act. A write waits until the old socket has gone.
REPOINT = """
files=$(grep -lxF {old} /sys/kernel/sunrpc/xprt-switches/*/xprt-*-tcp/dstaddr)
read now _ </proc/uptime; echo $now
for file in $files; do echo {new} >$file & done
ss -K -t dst {old} >/dev/null
while [ -n "$(jobs -r)" ]; do ss -K -t dst {old} >/dev/null; done
"""


def repoint(rig, volume):
    """The writer's stall, and the part of it that follows the first write to a transport."""
    old, silenced = rig.addresses[volume.name], rig.silence([volume])
    rig.serve_anew([volume])
    rig.sleep_until(silenced + SHORT_OUTAGE + rig.random.random())
    script = REPOINT.format(old=old, new=rig.addresses[volume.name])
    began = rig.lab.now()
    acted = float(rig.lab.run(["bash", "-c", script], timeout=60).stdout)
    stall = rig.stall(Move(volume, silenced, began))
    return stall, stall - (acted - began)


def by_hand(rig, moves):
    rig.pair(named=False)
    for volume in rig.volumes:
        rig.lab.mount(volume.export.source, volume.mountpoint, volume.options or "defaults")
    rig.write(pause=0.05, lock=False)
    stalls, kernels = zip(*(repoint(rig, rig.volumes[number % 2]) for number in range(moves)))
    records = sum(volume.writer.verify(volume.export) for volume in rig.volumes)
    return {"stalls": stalls, "kernel": kernels, "records": records}
