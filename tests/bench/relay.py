"""What a zone's relay costs, beside `repoint` and a direct mount."""

import json
import re
import time

from tests.bench.costs import FIO, ROUNDS, WORKLOADS
from tests.bench.stalls import SHORT_OUTAGE
from tests.lab.zone import Zone


def stalls_of(rig, volume, moves):
    """Each is a first move, since a later one only has to tell a relay that is already there."""
    lab, found = rig.lab, []
    for _ in range(moves):
        rig.write(volume, pause=0.05)
        rig.refill_budget()
        (move,) = rig.move_after(SHORT_OUTAGE + rig.random.random(), [volume])
        found.append(rig.stall(move))
        volume.writer.verify(volume.export)
        lab.wait_for(volume.name, address=volume.server.address, relayed_from=None, ready=True)
        lab.wait_until(lambda: not lab.run("pgrep -f 'relay/process[.]py'", False).stdout, every=1)
    return found


def throughput(lab):
    """MiB/s written, in turns."""
    found = {"direct": [], "data": []}
    for number in range(3 * ROUNDS):
        for side in sorted(found, reverse=number % 2):
            command = f"cd /mnt/{side}; {FIO} --name=write {WORKLOADS['throughput']}"
            found[side].append(json.loads(lab.run(command).stdout)["jobs"][0]["write"]["bw"] / 1024)
    return found


def relay(rig, moves):
    lab, found = rig.lab, {}
    volume = rig.add(options="vers=4.0", named=True)
    volume.export.write("contents", "")
    rig.addresses[volume.name] = volume.server.address
    rig.start(writers=False)
    found["repoint"] = stalls_of(rig, volume, moves)

    lab.daemon.stop()
    lab.run("umount /mnt/data; rm -r /run/guestinit; nft flush ruleset")  # a zone has no fence
    zone = Zone(lab, "lx")
    entry = 'name = "data"\nmountpoint = "/mnt/data"\noptions = "vers=4"\n'
    entry += f'nfsvolume = "{volume.export.at(volume.host)}"\n'
    lab.configure(f'brand = "lx"\n[metadata]\ntransport = "none"\n[[volume]]\n{entry}')
    rig.start(writers=False)
    found["relay"] = stalls_of(rig, volume, moves)

    lab.mount(lab.server().export().source, "/mnt/direct", "vers=4.0")
    holder = lab.spawn("exec sleep 600 3>/mnt/data/held")
    time.sleep(2)
    rig.move_after(SHORT_OUTAGE, [volume])
    assert lab.wait_for(volume.name, address=volume.server.address)["relayed_from"]
    found["throughput"] = throughput(lab)
    peak = re.search(r"VmHWM:\s+(\d+)", lab.read(f"/proc/{zone.relay_pid()}/status"))
    holder.kill()
    zone.close()
    return {**found, "memory": int(peak[1]) / 1024}
