"""A volume on one of the lab's servers."""

import itertools
import shlex
from dataclasses import dataclass, field, replace

from tests.lab.network import SUBNETS

DISKS = "/var/lib/lab/disks"
JOURNAL = "-J size=4 -E lazy_journal_init"
serial_numbers = itertools.count(1000)


def new_disk():
    return f"{DISKS}/{next(serial_numbers)}"


@dataclass
class Export:
    """A file system of its own, exported at its root, so every export's root is inode 2."""

    server: object
    path: str
    fsid: object  # a small number, or for Linux's server a UUID
    options: str
    disk: str = ""
    number: int = field(default_factory=serial_numbers.__next__)  # in Ganesha's handles
    has_journal: bool = False  # slower, but what was synced then outlives a power cut
    restrictions: tuple = ()  # (network, option) pairs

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

    def size(self, name):
        return self.server.guest.call("getsize", self.on_disk(name))

    def fingerprint(self):
        """Any write changes it."""
        command = ["find", self.on_disk(), "-printf", r"%P %i %s %C@\n"]
        return sorted(self.server.guest.run(command).stdout.splitlines())

    def snapshot(self, then=""):
        """A copy of the disk as it is now, for `Server.serve` or `swap_disk`.

        The server runs the script `then` straight afterwards.
        """
        path, copy = shlex.quote(self.path), replace(self, server=None, disk=new_disk())
        self.server.run(
            f"fsfreeze -f {path}; {self._copy_script(copy)}; fsfreeze -u {path}\n{then}"
        )
        return copy

    def swap_disk(self, snapshot):
        """Puts it in the place of a stopped server's disk, which it returns as a snapshot."""
        taken_out = replace(self, server=None)
        self.server.withdraw(self)
        self.server.run(["umount", "-l", self.path])
        self.disk = snapshot.disk
        self.attach()
        return taken_out

    def lose_unsynced(self):
        """Stops the file system dead, and returns what had reached its disk as a snapshot."""
        assert self.has_journal, "without a journal, synced changes would be lost too"
        self.server.guest.call("shut_down_file_system", self.on_disk())
        copy = replace(self, server=None, disk=new_disk())
        self.server.run(self._copy_script(copy))
        return copy

    def _copy_script(self, copy):
        handles = f"[ ! -e {self.disk}.handles ] || cp {self.disk}.handles {copy.disk}.handles"
        return f"cp {self.disk} {copy.disk}; {handles}"

    def restrict(self, subnet, option):
        """Clients in that subnet get `ro` or `root_squash`. For Linux's server."""
        self.restrictions += ((str(SUBNETS[subnet][1]), option),)
        self.server.run(self.server.export_script(self))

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

    def remove(self, keep_disk=False):
        self.server.exports.remove(self)
        self.server.withdraw(self)
        self.server.run(["umount", "-l", self.path] if keep_disk else self.discard_script())

    def discard_script(self):
        return f"umount -l {shlex.quote(self.path)}\nrm -f {self.disk}\n"

    def attach(self):
        """`mount` reuses a disk's loop device, so two nodes share one file system.

        Without barriers a sync ends in the disk's file, and spares the guest's own disk.
        """
        path, create = shlex.quote(self.path), ""
        if not self.disk:
            self.disk = new_disk()
            journal = JOURNAL if self.has_journal else "-O ^has_journal"
            create = f"mke2fs -q -t ext4 -b 4096 -N 8192 {journal} {self.disk} 512M"
        self.server.run(f"""
            mkdir -p {DISKS} {path}
            {create}
            mount -t ext4 -o loop,noinit_itable,nobarrier {self.disk} {path}
            {self.server.export_script(self)}
        """)
