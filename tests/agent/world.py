"""A guest's kernel, its sources and its NFS servers, in memory.

The kernel keeps the traps of Linux's: mounts of one address share a client, a move takes them all
along, and an unmount by path takes whatever is on top. Whatever guestinit must never do to it is
written down in `World.harm`.
"""

import itertools
import os
from dataclasses import dataclass
from math import inf
from types import SimpleNamespace

from guestinit.brands.base import Brand, Insight, LockRecovery
from guestinit.errors import BusyError, GuestinitError
from guestinit.model import (
    PIN,
    ROOT_USER,
    Candidate,
    Candidates,
    ClientId,
    Holder,
    Machine,
    Mount,
    MountTable,
    Route,
    Tally,
    Wanted,
    Writes,
)
from guestinit.nfs.dialect import Dialect, GoneError
from guestinit.nfs.rpc import SilentError
from guestinit.sources.gather import MetadataReport


class Killed(BaseException):
    """SIGKILL. Whatever the dying agent tries afterwards does not happen."""


@dataclass
class Client:
    first: str
    address: str


@dataclass
class Mounted:
    path: str
    device: str
    export: str = ""
    client: object = None  # None for a local file system
    disk: object = None
    ours: bool = False
    cached: object = None  # what the kernel knew of it when it was mounted
    busy: bool = False
    host: str = ""


class World:
    def __init__(self):
        self.now = 1000.0
        self.boot = 1
        self.can_heal = False
        self.servers = {}  # address: {export: Disk}
        self.clients = {}  # the server that gave each of our probes' client ids
        self.is_owed_a_change, self.writes = False, Writes()
        self.volumes, self.names = {}, {}  # by volume name: its entry, and its address in DNS
        self.stand_bys = {}  # a second address in DNS
        self.sources_fail = False
        self.round_trip = 0  # to every server, in seconds
        self.mounts = []  # oldest first
        self.steps, self.harm = [], []
        self.fault = lambda step: None  # may raise, before and after each step
        self.is_killed = False
        self.fenced = set()  # addresses to which the kernel cannot connect
        self.locked, self.stranded = {}, set()  # as in a MountTable
        self.devices = map("0:{}".format, itertools.count(50))

    def step(self, name):
        if self.is_killed:
            raise Killed
        self.steps.append(name)
        try:
            self.fault(name)
        except Killed:
            self.is_killed = True
            raise

    def serves(self, address, export):
        return self.servers.get(address, {}).get(export)

    def top(self, path):
        return next((mounted for mounted in reversed(self.mounts) if mounted.path == path), None)

    def attach(self, path, address=None, export="", ours=False):
        """With no address, a tmpfs."""
        clients = (m.client for m in self.mounts if m.client and m.client.first == address)
        client = next(clients, Client(address, address)) if address else None
        disk = client and self.serves(client.address, export)
        if client and not disk:
            raise GuestinitError(f"{address} does not export {export}")
        cached = disk and disk.kernel()
        self.mounts.append(Mounted(path, next(self.devices), export, client, disk, ours, cached))
        return self.mounts[-1]


class Kernel(Brand, Insight):
    """It plays every role itself."""

    name, versions, address_backend = "kvm", (4,), "none"
    takes_delegations = True
    stalls = SimpleNamespace(look=set, unheard=lambda _: set(), tallies={}, interval=lambda: inf)

    def __init__(self, config, world, moves_live):
        super().__init__(config)
        self.world, self.moves_live, self.can_heal = world, moves_live, world.can_heal
        self.insight, self._tallies = self, {}
        self.locks = LockRecovery(lambda *given: self.reclaim_locks(*given), self.free_locks)

    def machine(self):
        return Machine("guest", str(self.world.boot))

    def metadata_transport(self):
        return "none"

    def checks(self):
        return []

    def seal(self, directory, sealed):
        self.world.step("seal")

    @property
    def firewall(self):
        return self if self.config.fence else None

    def describe(self, mount, name):
        return None

    def reclaim_locks(self, mount, root):
        return False

    def fence(self, fences, proven):
        self.world.step("fence")
        kept = {fence.address for fence in fences if fence.is_closed is None}
        self.world.fenced = self.world.fenced & kept | {f.address for f in fences if f.is_closed}

    def holders(self, mount):
        return [Holder(7, "app")] if self.world.top(mount.mountpoint).busy else []

    def observe(self):
        def shown(mounted):
            first = mounted.client.first
            place = mounted.path, mounted.export, mounted.client.address, mounted.device
            cover = "" if self.world.top(mounted.path) is mounted else "tmpfs"
            route = Route("repoint", first) if self.moves_live else Route()
            mount = Mount(*place, version=4, first_address=first, route=route, covered_by=cover)
            return mount._replace(host=mounted.host or first)

        mounts = self.world.mounts
        others = {mounted.path: "tmpfs" for mounted in mounts if not mounted.client}
        nfs = tuple(shown(mounted) for mounted in mounts if mounted.client)
        return MountTable(nfs, others, frozenset(self.world.stranded), dict(self.world.locked))

    def free_locks(self, mount):
        if mount.device in self.world.locked:
            self.world.harm.append(f"a lock on {mount.mountpoint} was freed under its holder")
        self.world.stranded.discard(mount.device)
        self.world.step("after unlock")

    def evidence(self, mounts, silent_since=None):
        known = [mounted for mounted in self.world.mounts if mounted.client and self.moves_live]
        cached = {mounted.device: mounted.cached for mounted in known}
        return {mount: cached[mount.device] for mount in mounts if mount.device in cached}

    def tally(self, mount):
        """Every change to a disk counts as the guest's own."""
        disk = next((m.disk for m in self.world.mounts if m.device == mount.device), None)
        changes = sum(file.changed for file in disk.files.values()) if disk else 0
        if changes != self._tallies.get(mount.device, Tally()).changes:
            self._tallies[mount.device] = Tally(changes, self.world.now, self.world.writes)
        return self._tallies.get(mount.device, Tally())

    def writes(self, mounts):
        return dict.fromkeys(mounts, self.world.writes)

    def has_unanswered_change(self, mounts):
        return self.world.is_owed_a_change

    def mount(self, volume, address, offer):
        world = self.world
        world.step("before mount")
        if world.top(volume.mountpoint):
            world.harm.append(f"{volume.name} was mounted over something")
        mounted = world.attach(volume.mountpoint, address, volume.export, ours=True)
        # With nothing mounted, a source is believed. Nothing else may lead to another volume.
        if mounted.disk.name != volume.name and world.names[volume.name] != mounted.client.address:
            world.harm.append(f"{volume.name} was mounted from {mounted.disk.name}'s server")
        world.step("after mount")

    def unmount(self, mount, force=False):
        world = self.world
        world.step("before unmount")
        top = world.top(mount.mountpoint)
        if top.busy and not force:
            raise BusyError(f"{top.path} is in use")
        if not top.ours:
            world.harm.append(f"somebody else's mount on {top.path} was unmounted")
        world.mounts.remove(top)
        world.step("after unmount")

    def heal(self, renewal):
        """The old mount lives on, unseen, while it is busy."""
        world = self.world
        world.step("before heal")
        old = world.top(renewal.mount.mountpoint)
        if old.busy and not renewal.is_dead:
            raise BusyError(f"{old.path} is in use")
        if old.busy and old.disk in (each.get(old.export) for each in world.servers.values()):
            world.harm.append(f"{old.path} was replaced while its open files were alive")
        world.attach(old.path, renewal.address, old.export, old.ours).host = old.host
        old.path = ""
        if not old.busy:
            world.mounts.remove(old)
        world.step("after heal")

    def move(self, moves):
        world = self.world
        for move in moves:
            mounts, address = move.mounts, move.address
            world.step("before move")
            if move.last_look:
                move.last_look()
            client = next(m.client for m in world.mounts if m.device == mounts[0].device)
            for mounted in (mounted for mounted in world.mounts if mounted.client is client):
                if mounted.path and world.serves(address, mounted.export) is not mounted.disk:
                    world.harm.append(f"{mounted.path} was moved to another volume")
            client.address = address
            world.step("after move")


class Sources:
    """Every volume is listed by a name, and answers come at once."""

    def __init__(self, world):
        self.world = world
        self._heard, self._wanted, self._names = None, Wanted(complete=False), {}

    def poll(self, trouble, doubts):
        said = tuple(self.world.volumes.values()), dict(self.world.names)
        if self.world.sources_fail or said == self._heard:
            return False
        self._heard, self._wanted, self._names = said, Wanted(said[0]), said[1]
        return True

    def wanted(self):
        return self._wanted

    def candidates(self, volume, in_outage=False):
        if volume.origin == PIN or volume.is_nameless:
            return Candidates((Candidate(volume.host, volume.origin),))
        address = self._names[volume.host if volume.is_followed else volume.name]
        listed = filter(None, (address, self.world.stand_bys.get(volume.name)))
        return Candidates(tuple(Candidate(a, "dns", not self.world.sources_fail) for a in listed))

    def follow(self, volumes):
        pass

    def report(self):
        return MetadataReport(error="it does not answer" if self.world.sources_fail else None)

    def value(self, key):
        return ""

    def busy(self):
        return False

    def next_due(self):
        return float("inf")

    def demand(self):
        pass


class Connection:
    """To whoever has the address now. It breaks when they leave."""

    def __init__(self, world, address, timeout=1):
        self.world, self.address, self.timeout = world, address, timeout
        self.round_trip = world.round_trip
        self._server = world.servers.get(address)
        self.exports()

    def exports(self):
        if self._server is None or self.world.servers.get(self.address) is not self._server:
            raise SilentError("it does not answer")
        if self.timeout < self.world.round_trip:
            raise SilentError("it does not answer")
        return self._server

    def fileno(self):
        return None

    def close(self):
        pass


class Nfs(Dialect):
    """Hands each call to the disk that knows its handle."""

    version = 4

    def ping(self):
        self.connection.exports()

    def open_export(self, export):
        if export not in self.connection.exports():
            raise GoneError("it does not export that path")
        return self.connection.exports()[export].open_export(export)

    def attributes(self, handle, user=ROOT_USER, times=False):
        return self._disk(handle).attributes(handle, user, times)

    def owner(self, handle):
        return self._disk(handle).owner(handle)

    def rights(self, handle, user):
        return self._disk(handle).rights(handle, user)

    def write_verifier(self, file, user):
        return self._disk(file).write_verifier(file, user)

    def listing(self, directory, page, user=ROOT_USER):
        return self._disk(directory).listing(directory, page, user)

    def register(self):
        client = ClientId(0, os.urandom(8), b"", b"")
        self.connection.world.clients[client.owner] = self.connection.exports()
        return client

    def knows(self, client):
        return self.connection.world.clients.get(client.owner) is self.connection.exports()

    def names(self, directory, user=ROOT_USER):
        return self._disk(directory).names(directory, user)

    def lookup(self, directory, name, user=ROOT_USER):
        return self._disk(directory).lookup(directory, name, user)

    def _disk(self, handle):
        for disk in self.connection.exports().values():
            if any(file.handle == handle for file in disk.files.values()):
                return disk
        raise GoneError("it does not know that handle")


def use(cache, disk, *paths, is_outdated=False):
    for file in map(disk.witness, paths):
        cache[file.handle] = file._replace(is_outdated=is_outdated)
