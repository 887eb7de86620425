"""The lab's guest as a zone: Linux's NFS client, behind stand-ins for the native programs."""

import json
import shlex
import time
from ast import literal_eval
from pathlib import Path

from guestinit.model import KERNEL_PORTS
from tests.standins import illumos, ipadm
from tests.standins import zone as standin

STANDIN = "/opt/lab/tests/standins/zone.py"
IPADM, ADDRESSES = "/opt/lab/tests/standins/ipadm.py", "/var/log/zone-addresses"
KEYS = "/tmp/metadata"
AFTER_THE_PLATFORM = "[Unit]\nConditionPathExists=/run/lab/platform\n"


class Zone:
    """Dresses the lab's guest as a zone of this brand. As "kvm" it stays as it is."""

    def __init__(self, lab, brand):
        self.lab, self.brand, self.values = lab, brand, {}
        lab.write(f"/{standin.CALLS}", "")
        lab.configure(f'brand = "{brand}"\n[metadata]\ninterval = 2\nburst = 100\nrefill = 1\n')
        if brand == "kvm":
            return
        self.socket = Path("/", standin.SOCKETS[brand])
        lab.run(["mkdir", "-p", self.socket.parent])
        for path, script in standin.scripts(brand, "/", "python3", STANDIN).items():
            lab.write(f"/{path}", script, 0o755)
        habits = f"import tests.standins.illumos as habits; habits.install({brand!r})\n"
        lab.write("/usr/lib/python3/dist-packages/zone.pth", habits)
        self.take_up_habits()
        lab.write(ADDRESSES, repr(ipadm.AT_BOOT))
        program = f'#!/bin/sh\nexec python3 -SI {IPADM} {ADDRESSES} on_linux "$@"\n'
        lab.write(f"{'/native' * (brand == 'lx')}/usr/sbin/ipadm", program, 0o755)
        if brand == "smartos":
            lab.write("/etc/mnttab", standin.SYSTEM_MOUNTS)
            lab.write("/etc/vfstab", "")
            # The lab itself must go on finding Linux's.
            for name in ("mount", "umount"):
                lab.write(f"/usr/local/sbin/{name}", f'#!/bin/sh\nexec /bin/{name} "$@"\n', 0o755)

    def take_up_habits(self):
        self.lab.run(f"touch /dev/tcp; nft -f - <<END\n{illumos.RULES}\nEND")
        self.connect_from(illumos.PORTS)

    def connect_from(self, ports):
        """The ports from which the kernel makes its next connections."""
        for name, port in [("max", 1023), ("min", min(ports)), ("max", max(ports))]:
            self.lab.write(f"/proc/sys/sunrpc/{name}_resvport", str(port))

    def provision(self, *volumes):
        """Serves sdc:volumes, and does with it what the platform does before init."""
        self.publish(*volumes, key="sdc:volumes")
        self.lab.spawn(["exec", "python3", "-SI", STANDIN, "/", "metadata", self.socket, KEYS])
        if self.brand == "smartos":
            self.lab.write(
                "/etc/vfstab", standin.mdata_fetch(self.lab.read("/etc/vfstab"), volumes)
            )
        self.lab.wait_until(lambda: self.lab.exists(self.socket), "the metadata socket")

    def mount_natively(self, source, mountpoint):
        """As the platform does, which names a version only in LX."""
        program = {
            "lx": "/native/usr/lib/fs/nfs/mount -o vers=3,sec=sys,rw",
            "smartos": "/usr/sbin/mount -F nfs -o rw",
        }
        words = shlex.join([source, mountpoint])
        self.lab.run(f"mkdir -p {mountpoint}; {program[self.brand]} {words}")

    def publish(self, *volumes, key="guestinit:volumes"):
        self.set(key, json.dumps(volumes))

    def set(self, key, value):
        self.values[key] = value
        self.lab.write(f"{KEYS}/{key}", value)

    def reboot(self, while_down=lambda: None):
        """The platform does its part, and then guestinit's services start."""
        lab = self.lab
        for unit in ("guestinit", "guestinit-boot"):
            lab.write(f"/etc/systemd/system/{unit}.service.d/platform.conf", AFTER_THE_PLATFORM)
        lab.reboot()
        self.take_up_habits()
        while_down()
        for key, value in self.values.items():
            self.set(key, value)
        volumes = json.loads(self.values["sdc:volumes"])
        lab.run(["rm", "-f", self.socket, f"/{standin.PURGED}"])
        self.provision(*volumes)
        if self.brand == "smartos":
            lab.write(
                "/etc/mnttab", standin.SYSTEM_MOUNTS.replace("1700000001", f"{time.time():.0f}")
            )
        else:
            for volume in volumes:
                self.mount_natively(volume["nfsvolume"], volume["mountpoint"])
        lab.write("/run/lab/platform", "")
        lab.daemon.start(boot=True)

    def close(self):
        self.connect_from(KERNEL_PORTS)
        self.lab.run(f"rm -rf /native /.zonecontrol /dev/tcp /{standin.PURGED}")
        self.lab.run("systemctl stop lx_lockd", check=False)
        assert not [call for call in self.calls() if call.startswith(("MISUSE", "umount -f"))]

    def addresses(self):
        return [each["addr"] for each in literal_eval(self.lab.read(ADDRESSES))["objects"].values()]

    def relay_pid(self):
        return int(self.lab.run("systemctl show -P MainPID guestinit-relay").stdout)

    def calls(self):
        return self.lab.read(f"/{standin.CALLS}").splitlines()


def entry(name, export, address=None):
    source = export.at(address or export.server.address)
    return {"name": name, "nfsvolume": source, "mountpoint": f"/mnt/{name}", "type": "tritonnfs"}
