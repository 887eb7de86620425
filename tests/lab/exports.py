"""A volume on one of the lab's servers."""

import itertools
import shlex
from dataclasses import dataclass, field

DISKS = "/var/lib/lab/disks"
serial_numbers = itertools.count(1000)


@dataclass
class Export:
    """A file system of its own, exported at its root, so every export's root is inode 2."""

    server: object
    path: str
    fsid: object  # a small number, or for Linux's server a UUID
    options: str
    disk: str = ""
    number: int = field(default_factory=serial_numbers.__next__)  # in Ganesha's handles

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
        self.server.add(self)

    def remove(self):
        self.server.exports.remove(self)
        self.server.withdraw(self)
        self.server.run(self.discard_script())

    def discard_script(self):
        return f"umount -l {shlex.quote(self.path)}\nrm {self.disk}\n"

    def attach(self):
        path, create = shlex.quote(self.path), ""
        if not self.disk:
            self.disk = f"{DISKS}/{next(serial_numbers)}"
            create = f"mke2fs -q -t ext4 -b 4096 -N 8192 -O ^has_journal {self.disk} 512M"
        self.server.run(f"""
            mkdir -p {DISKS} {path}
            {create}
            mount -t ext4 -o loop,noinit_itable {self.disk} {path}
            {self.server.export_script(self)}
        """)
