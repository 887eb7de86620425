"""The kernel's NFS server, once for each namespace, and its exports."""

import itertools
import shlex
from dataclasses import dataclass

from tests.lab.network import TUNING, Namespace, ip, placed

LEASE = GRACE = 10  # seconds; the least that the kernel takes
FLAVOURS = {
    "default": "-V 3 -V 4",
    "triton1": "-V 3 -N 4",  # Triton's storage server, version 1: no lock manager either
    "v4": "-N 3 -V 4",
    "v4.1": "-N 3 -V 4 -N 4.0",
}
DISKS = "/var/lib/lab/disks"
serial_numbers = itertools.count(1000)


@dataclass
class Export:
    """A file system of its own, exported at its root, so every export's root is inode 2."""

    server: "Server"
    path: str
    fsid: int
    options: str
    disk: str = ""

    @property
    def source(self):
        """`ADDRESS:PATH`, with the server's newest address."""
        return self.at(self.server.address)

    def at(self, host):
        return f"[{host}]:{self.path}" if ":" in host else f"{host}:{self.path}"

    def on_disk(self, name=""):
        """Where the guest can reach a file on the server's disk, without NFS."""
        return f"/proc/{self.server.namespace.pid}/root{self.path}/{name}"

    def read_bytes(self, name):
        return self.server.guest.read_bytes(self.on_disk(name))

    def read(self, name):
        return self.server.guest.read(self.on_disk(name))

    def write(self, name, data):
        self.server.guest.write(self.on_disk(name), data)

    def listdir(self):
        return [name for name in self.server.guest.listdir(self.on_disk()) if name != "lost+found"]

    def locks(self, name):
        """The server's lines of /proc/locks for this file."""
        return self.server.guest.call("locks", self.on_disk(name))

    def rival_can_lock(self, name):
        return self.server.guest.call("try_lock", self.on_disk(name))

    def recreate(self, fsid=None):
        """Puts a new, empty volume at the same path, with a new fsid unless one is given."""
        self.remove()
        self.fsid, self.disk = fsid or next(serial_numbers), ""
        self.attach()
        self.server.exports.append(self)

    def remove(self):
        self.server.run(f"exportfs -u {shlex.quote('*:' + self.path)}\n{self.discard_script()}")
        self.server.exports.remove(self)

    def discard_script(self):
        return f"umount -l {shlex.quote(self.path)}\nrm {self.disk}\n"

    def attach(self):
        path, create = shlex.quote(self.path), ""
        if not self.disk:
            self.disk = f"{DISKS}/{next(serial_numbers)}"
            create = f"mke2fs -q -t ext4 -b 4096 -N 8192 -O ^has_journal {self.disk} 512M"
        options = f"rw,insecure,no_root_squash,no_subtree_check,fsid={self.fsid},{self.options}"
        self.server.run(f"""
            mkdir -p {DISKS} {path}
            {create}
            mount -t ext4 -o loop,noinit_itable {self.disk} {path}
            exportfs -i -o {options.rstrip(",")} '*':{path}
        """)


class Server:
    def __init__(self, network, flavour):
        self.network = network
        self.guest = network.guest
        self.flavour = flavour
        self.addresses = []
        self.former_addresses = []
        self.exports = []
        self.running = True
        self._is_hidden = False

    @property
    def address(self):
        return self.addresses[-1]

    def run(self, command, **options):
        return self.namespace.run(command, **options)

    def export(self, path="/exports/data", fsid=None, options=""):
        export = Export(self, path, fsid or next(serial_numbers), options)
        export.attach()
        self.exports.append(export)
        return export

    def add_address(self, address=None, subnet="main"):
        """Takes `address`, or a fresh one in the subnet main, other, ipv6 or second."""
        address = address or self.network.fresh_address(subnet)
        self.set_addresses([*self.addresses, address])
        return address

    def remove_address(self, address=None):
        """With no argument, removes them all."""
        self.set_addresses([kept for kept in self.addresses if address not in (None, kept)])

    def move(self, address=None, subnet="main"):
        """Drops every address and takes a new one, which it returns."""
        address = address or self.network.fresh_address(subnet)
        self.set_addresses([address])
        return address

    def set_addresses(self, addresses):
        gone = [address for address in self.addresses if address not in addresses]
        new = [address for address in addresses if address not in self.addresses]
        if gone or new:
            changes = ip(
                *(f"address delete {placed(address)}" for address in gone),
                *(f"address add {placed(address)}" for address in new),
            )
            # The guest forgets who had the address before, as it would on a gratuitous ARP.
            forget = ip(*(f"neighbour flush to {address}" for address in new))
            enter = f"nsenter -t {self.namespace.pid} -n "
            self.guest.run(enter + changes + (forget if new else ""))
        self.addresses = list(addresses)
        self.former_addresses += gone
        self.network.used.update(new)

    def black_hole(self):
        """Drops every packet in silence, until `restore`."""
        chains = "".join(
            f"chain {hook} {{ type filter hook {hook} priority 0; {side} != lo drop; }}; "
            for hook, side in [("input", "iifname"), ("output", "oifname")]
        )
        self.run(["nft", f"table inet hole {{ {chains} }}"])
        self._is_hidden = True

    def restore(self):
        if self._is_hidden:
            self.run("nft delete table inet hole")
        self._is_hidden = False

    def stop(self):
        """Stops nfsd and lockd, which forget opens and locks. The address refuses connections."""
        # The guest's one lockd outlives any server, and would keep its locks.
        unlock = [
            f"echo {shlex.quote(e.path)} >/proc/fs/nfsd/unlock_filesystem" for e in self.exports
        ]
        # A crash leaves statd's list of clients, without which there would be no grace period.
        keep, put_back = "cp -a /var/lib/nfs/sm /run", "cp -a /run/sm /var/lib/nfs; rm -r /run/sm"
        self.run("\n".join([keep, *unlock, "echo 0 >/proc/fs/nfsd/threads", put_back]))
        self.running = False

    def start(self, grace=True):
        """With `grace`, as after a crash: tells version 3 clients, and waits for reclaims."""
        script = f"rpc.nfsd {FLAVOURS[self.flavour]} -G {GRACE} -L {LEASE} 4\n"
        if self.flavour == "triton1":
            script += "for version in 1 3 4; do rpcinfo -d 100021 $version; done\n"
        elif grace:
            script += "sm-notify -f -m 1\n"
        self.run(script, lasting=True)
        self.running = True
        if not grace:
            self.end_grace()

    def restart(self):
        self.stop()
        self.start()

    def end_grace(self):
        self.run("""
            for switch in nfsd/v4_end_grace lockd/nlm_end_grace; do
                echo Y 2>/dev/null >/proc/fs/$switch || true
            done
        """)

    def power_on(self):
        """Builds the server, also after the guest has rebooted, from what this object knows."""
        self.namespace = Namespace(self.guest, self.network.switch)
        self.run(TUNING)
        self.network.plug(self.namespace.pid, "eth0", "eth1")
        daemons = {
            "triton1": "rpc.mountd -p 1892 -N 4",
            "default": "rpc.statd --no-notify; nfsdcld; rpc.mountd",
        }.get(self.flavour, "nfsdcld; rpc.mountd -N 2 -N 3")
        self.run(
            ip("link set lo up", "link set eth0 up", "link set eth1 up")
            + f"echo server{self.namespace.pid} >/proc/sys/kernel/hostname\n"
            "mount -t tmpfs -o mode=755 run /run\n"
            "mount -t tmpfs -o mode=755 state /var/lib/nfs\n"
            "cd /var/lib/nfs\n"
            "mkdir sm sm.bak nfsdcld /run/rpc_pipefs /run/rpcbind\n"
            ": >etab; : >rmtab\n"
            "mount -t nfsd nfsd /proc/fs/nfsd\n"
            "mount -t rpc_pipefs pipes /run/rpc_pipefs\n"
            f"rpcbind; {daemons}",
            lasting=True,
        )
        if self.running:
            self.start(grace=False)
        for export in self.exports:
            export.attach()
        addresses, self.addresses = self.addresses, []
        self.set_addresses(addresses)
        self._is_hidden = False

    def clear(self):
        """Makes it fit for the next test."""
        self.set_addresses([])
        self.former_addresses.clear()
        self.run("exportfs -ua\n" + "".join(e.discard_script() for e in reversed(self.exports)))
        self.exports = []
        self.end_grace()
