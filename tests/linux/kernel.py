"""Linux's NFS client, its firewall and its servers, in memory and in files under one folder.

It has the habits that make a move hard:

- Only `addr=` follows a repoint. The source and /proc/fs/nfsfs keep the first address.
- A rewritten transport keeps its old socket, and makes no new one until that is destroyed.
- A write to a locked transport waits until its socket is destroyed.
- A connection that gets no answer backs off, here for ever.
- Version 3 has a transport for locks too, and connects again from the same port.
- A conntrack entry outlives its socket, beats any new rule, and comes back while it is in use.
- A version 3 server files a lock under both addresses, and frees it only on hearing of a restart.
"""

import errno
import json
import re
import shutil
import socket
from concurrent.futures import Future
from dataclasses import dataclass, field
from ipaddress import ip_address
from itertools import count
from types import SimpleNamespace

from guestinit.errors import HungError
from guestinit.linux import (
    conntrack,
    hold,
    locking,
    locktable,
    lostlocks,
    mover,
    sockets,
    subscriptions,
)
from guestinit.linux.firewall import deadends
from guestinit.linux.repoint import resend, sunrpc
from guestinit.nfs import confirm, locks, lockstate, translation
from guestinit.nfs.rpc import SilentError
from guestinit.nfs.xdr import Reader, opaque, u32
from guestinit.runtime import backoff, child, programs, routes, store

NFS, LOCKD, STATD = 2049, 4045, 4046
HOLDER = 77  # the process that takes every lock
_CANCEL, _NOTIFY, _IN_GRACE = 3, 6, 4


class KilledError(Exception):
    """Raised at every step of an agent that is dead, so that its clean-up does nothing."""


class _BlockedError(Exception):
    pass


@dataclass(eq=False)
class Server:
    addresses: set
    filed: set = field(default_factory=set)  # version 3 locks: inode, its address and the guest's
    boots: int = 1
    is_in_grace: bool = False

    def restart(self):
        self.filed, self.boots, self.is_in_grace = set(), self.boots + 1, True


@dataclass
class Socket:
    destination: str
    source: str
    cookie: int
    reached: str = ""  # nobody, while it is connecting


@dataclass(eq=False)
class Transport:
    name: str
    address: str
    port: int
    source_port: int
    keeps_port: bool
    socket: Socket = None
    is_locked: bool = False

    @property
    def flow(self):
        return self.source_port, self.socket.destination, self.port


@dataclass(eq=False)
class Mounted:
    path: str
    device: int
    first: str
    version: str
    transports: list
    locks: set = field(default_factory=set)  # inodes


class Kernel:
    def __init__(self, root, patch):
        self.root, self.now, self.address = root, 1000.0, "192.0.2.2"
        self.has_sysfs, self.programs, self.nat = True, {"nft"}, None
        self.has_udp = True  # the servers' lock managers
        self.servers, self.mounts = [], []
        self.tables, self.tracked, self.dead_ends = {}, {}, {}
        self.is_busy = False  # with a call that the server has not answered
        self.answered = 5  # calls
        self.failing = set()  # "nft" or "conntrack"
        self.steps = []  # what the agent has done
        self.before_step = lambda step: None
        self.steps_left = float("inf")
        self._numbers, self._generation, self._blocked = count(1), 0, []
        self._rewrite_file = sunrpc._rewrite
        self._install(patch)
        self._write("proc/sys/kernel/random/boot_id", "boot")
        self._write(f"proc/{HOLDER}/comm", "writer")
        for module in ("nf_tables", "nft_nat"):
            (root / "sys/module" / module).mkdir(parents=True)
        self.run()

    # What a test does

    def server(self, *addresses):
        self.servers.append(Server(set(addresses)))
        return self.servers[-1]

    def mount(self, address, version="3", nconnect=1):
        """It shares the client that is filed under that address, wherever that has gone."""
        shared = [m.transports for m in self.mounts if (m.first, m.version) == (address, version)]
        transports = shared[0] if shared else []
        for port in () if shared else [NFS] * nconnect + [LOCKD] * (version == "3"):
            taken = {each.name for each in (*self.transports(), *transports)}
            names = (f"switch-{n}/xprt-{n}-tcp" for n in count())  # the lowest is used again
            name = next(name for name in names if name not in taken)
            transports.append(Transport(name, address, port, self._port(), version < "4.1"))
        device = next(n for n in count(40) if n not in {m.device for m in self.mounts})
        self.mounts.append(
            Mounted(f"{self.root}/mnt/{device}", device, address, version, transports)
        )
        self.run()
        return self.mounts[-1]

    def unmount(self, mount):
        self.mounts.remove(mount)
        self.run()

    def lock(self, mount, inode=12):
        """False if it has to wait: for a hold to end, or for a stranded lock."""
        transport = mount.transports[-1]
        server = self._peer(transport)
        if not server or self.is_held(transport) or any(inode == f[0] for f in server.filed):
            return False
        mount.locks.add(inode)
        if mount.version == "3":
            server.filed.add((inode, transport.socket.reached, self.address))
            self._write(f"var/lib/nfs/sm/{mount.first}", f"0100007f 000186b5 {mount.first} guest")
        self.run()
        return True

    def unlock(self, mount, inode=12):
        mount.locks.remove(inode)
        transport = mount.transports[-1]
        self._peer(transport).filed.discard((inode, transport.socket.reached, self.address))
        self.run()

    def flush_ruleset(self):
        self.tables.clear()
        self._generation += 1

    def revive(self):
        """Lets a new agent act. The old one's children have gone."""
        self.steps_left, self._blocked = float("inf"), []

    def transports(self):
        return list(dict.fromkeys(each for mount in self.mounts for each in mount.transports))

    def reached(self, mount):
        """The addresses at which its transports are answered, with None for one that hangs."""
        return {t.socket.reached if self._peer(t) else None for t in mount.transports}

    def redirects(self):
        return dict(re.findall(r"daddr (\S+) tcp .* daddr set (\S+)", self._ruleset()))

    def is_held(self, transport):
        rule = rf"daddr {transport.socket.reached} tcp dport {transport.port} .*> \d+ +drop"
        return any(
            re.search(rule, text) and self.now < made + int(re.search(r"timeout (\d+)s", text)[1])
            for _, made, text in self.tables.values()
        )

    # What the kernel does by itself

    def run(self):
        for transport in self.transports():
            reached = transport.socket and transport.socket.reached
            if reached and self._track(transport) != reached and self._at(self._track(transport)):
                transport.socket = None  # whoever gets its packets now resets it
            if transport.socket is None:
                self._connect(transport)
        self._publish()

    def _connect(self, transport):
        if not transport.keeps_port:
            transport.source_port = self._port()
        transport.socket = Socket(transport.address, self.address, next(self._numbers))
        reached, wanted = self._track(transport), self.redirects().get(transport.address)
        is_untranslated = reached == transport.address and wanted not in (None, reached)
        is_dead_end = wanted is None and transport.address in self.dead_ends
        if self._at(reached) and not (is_untranslated or is_dead_end):
            transport.socket.reached = reached

    def _track(self, transport):
        destination = transport.socket.destination
        translated = self.redirects().get(destination, destination)
        return self.tracked.setdefault(transport.flow, translated)

    def _peer(self, transport):
        made = transport.socket
        is_current = (made.destination, made.source) == (transport.address, self.address)
        is_routed = made.reached == made.destination or made.destination in self.redirects()
        return self._at(made.reached) if is_current and is_routed else None

    def _at(self, address):
        return next((server for server in self.servers if address in server.addresses), None)

    def _port(self):
        return 665 + next(self._numbers) % 359

    def _ruleset(self):
        return "".join(text for _, _, text in self.tables.values())

    def _publish(self):
        table, volumes, stats, held = "", "", "device proc mounted on /proc with fstype proc\n", ""
        for mount in self.mounts:
            kind, source = "nfs" if mount.version == "3" else "nfs4", f"{mount.first}:/data"
            options = f"rw,vers={mount.version},proto=tcp,addr={mount.transports[0].address}"
            table += f"9 1 0:{mount.device} / {mount.path} rw - {kind} {source} {options}\n"
            first = ip_address(mount.first).packed.hex()
            volumes += f"v{mount.version[0]} {first}  801 0:{mount.device}  3e8:0  no\n"
            stats += f"device {source} mounted on {mount.path} with fstype {kind} statvers=1.1\n"
            stats += f"\txprt:\ttcp 700 1 2 0 3 {self.answered} {self.answered} 0 9 0 2 0 0\n"
            for inode in mount.locks:
                held += f"1: POSIX  ADVISORY  WRITE {HOLDER} 00:{mount.device:x}:{inode} 0 EOF\n"
        self._write("proc/self/mountinfo", table)
        self._write("proc/fs/nfsfs/volumes", volumes)
        self._write("proc/self/mountstats", stats)
        self._write("proc/locks", held)
        switches = self.root / sunrpc.SWITCHES
        shown = self.transports() if self.has_sysfs else []
        for folder in {*switches.glob("*/*")} - {switches / each.name for each in shown}:
            shutil.rmtree(folder)
        for each in shown:
            state = "CONNECTED" if each.socket.reached else "CONNECTING"
            folder = f"{sunrpc.SWITCHES}/{each.name}"
            self._write(f"{folder}/dstaddr", f"{each.address}\n")
            self._write(f"{folder}/xprt_state", f"state={' LOCKED' * each.is_locked} {state}\n")
            calls = int(self.is_busy)
            self._write(f"{folder}/xprt_info", f"pending_q_len={calls}\ntasks_queuelen={calls}\n")

    def _write(self, name, text):
        path = self.root / name
        if not path.exists() or path.read_text() != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    # What the agent calls

    def _install(self, patch):
        clock = SimpleNamespace(monotonic=lambda: self.now, sleep=self._sleep)
        for module in (backoff, hold, locking, locktable, lostlocks, resend):
            patch.setattr(module, "time", clock)
        for module in (mover, sunrpc):
            patch.setattr(module, "jobs", SimpleNamespace(submit=self._submit))
        write = store.write_atomically
        for owner, name, replacement in [
            (child, "run", self._run_program),
            (child, "call", lambda _task, _timeout, function, *arguments: function(*arguments)),
            (programs, "find", lambda name, *_: name if name in self.programs else None),
            (store, "write_atomically", lambda *given: (self._step("save"), write(*given))),
            (routes, "source_for", lambda _: self.address),
            (routes, "is_local", lambda address: address == self.address),
            (sockets, "connections", self._connections),
            (sockets, "destroy", self._destroy),
            (sockets, "awaiting_acknowledgement", lambda *_: iter(())),
            (conntrack, "entries", self._entries),
            (conntrack, "delete", self._delete_entry),
            (subscriptions, "firewall", self._subscribe),
            (deadends, "keep", self._keep_dead_ends),
            (sunrpc, "_rewrite", self._rewrite),
            (confirm, "_touch", self._touch),
            (locks, "_find", self._find_service),
            (locks.Service, "call", lambda *given: self._call(*given)),
            (lockstate, "meet", lambda at, _: lockstate.Run(b"a", b"%d" % self._at(at).boots)),
            (locking, "_write_verifier", lambda mount, _: b"%d" % self._at(mount.address).boots),
            (locks, "hears_statd", lambda _: self.has_udp),
            (translation, "doubt", lambda _: self.nat),
        ]:
            patch.setattr(owner, name, replacement)

    def _step(self, step):
        self.steps_left -= 1
        if self.steps_left < 0:
            raise KilledError(step)
        self.run()
        self.before_step(step)
        self.steps.append(step)

    def _sleep(self, seconds):
        self.now += seconds
        self.before_step("sleep")

    def _submit(self, work, outcome=None):
        """At once and with no thread, so that every run takes the same steps."""
        outcome = outcome or Future()
        try:
            outcome.set_result(work())
        except _BlockedError:
            self._blocked.append((work, outcome))
        return outcome

    def _rewrite(self, folder, address):
        (transport,) = (each for each in self.transports() if folder.match(each.name))
        if transport.is_locked:
            raise _BlockedError
        self._step("rewrite")
        self._rewrite_file(folder, address)
        if transport.address == address and not transport.socket.reached:
            transport.socket = None
        transport.address = address
        self.run()

    def _connections(self):
        return [
            sockets.Connection(
                *(each.socket.source, *each.flow, socket.AF_INET, b"%d" % each.socket.cookie),
                is_connecting=not each.socket.reached,
                retries_in=0 if each.socket.reached else 30,
            )
            for each in self.transports()
        ]

    def _destroy(self, connection):
        self._step("destroy")
        for each in self.transports():
            if b"%d" % each.socket.cookie == connection.socket_id:
                each.socket, each.is_locked = None, False
        self.run()
        blocked, self._blocked = self._blocked, []
        for waiting in blocked:
            self._submit(*waiting)

    def _touch(self, groups):
        self._step("touch")
        paths = [first for first, *_ in groups]
        for mount in (mount for mount in self.mounts if mount.path in paths):
            for transport in (each for each in mount.transports if each.port == NFS):
                if self.is_held(transport) or not self._peer(transport):
                    raise HungError(f"I/O on {mount.path} did not finish")

    def _subscribe(self, _):
        seen = self._generation

        def has_news():
            nonlocal seen
            before, seen = seen, self._generation
            return before != seen

        return SimpleNamespace(has_news=has_news)

    def _keep_dead_ends(self, _root, _family, ends):
        self._step("route")
        self.dead_ends = dict(ends)
        self._write("proc/net/arp", "IP address\n" + "192.0.0.8 0x1 0x6\n" * bool(ends))
        return set()

    def _run_program(self, argv, *_):
        program, *words = argv
        if program in self.failing:
            return child.Result(1, f"{program}: Operation failed: No buffer space available")
        return {"nft": self._nft}[program](words)

    def _nft(self, words):
        if words[0] == "--check":
            return child.Result(0, "")
        if words[0] == "--json":
            return child.Result(0, json.dumps({"nftables": self._list(words[1])}))
        self._step("nft")
        script = "".join(words)
        for name in re.findall(r"^delete table (.*)", script, re.MULTILINE):
            self.tables.pop(name, None)
        for text, name in re.findall(r"^(table (\S+ \S+) {\n(?:.*\n)*?}\n}\n)", script, re.M):
            self.tables[name] = next(self._numbers), self.now, text
        self._generation += 1
        return child.Result(0, "")

    def _list(self, command):
        if command == "list tables":
            return [
                {"table": dict(zip(("family", "name"), name.split()), handle=handle)}
                for name, (handle, _, _) in self.tables.items()
            ]
        text = self.tables[command.removeprefix("list table ")][2]
        return [{"rule": {"comment": each}} for each in re.findall(r'comment "(.*)"', text)]

    def _entries(self, _):
        if "conntrack" in self.failing:
            raise OSError(errno.ENOBUFS, "No buffer space available")
        for (sport, at, dport), reached in self.tracked.items():
            yield conntrack.Entry((self.address, sport), (at, dport), reached, b"")

    def _delete_entry(self, entry):
        self._step("conntrack")
        self.tracked.pop((entry.source[1], *entry.destination), None)

    def _find_service(self, name, address, program):
        if address != "127.0.0.1" and not self._at(address):
            raise SilentError(f"{address} does not answer")
        return locks.Service(address, STATD if name == "statd" else LOCKD, program)

    def _call(self, service, procedure=0, arguments=b"", _user=None):
        server = self._at(service.address)
        if (service.port, procedure) == (LOCKD, _CANCEL):
            return Reader(opaque(b"ask") + u32(_IN_GRACE * server.is_in_grace))
        if (service.port, procedure) == (STATD, _NOTIFY):
            self._step("notify")
            host = Reader(arguments).opaque().decode()
            if not server:
                self._reclaim(host)
            elif self.has_udp:
                server.filed = {lock for lock in server.filed if lock[2] != host}
        return Reader(b"")

    def _reclaim(self, first):
        for mount in (m for m in self.mounts if (m.first, m.version) == (first, "3")):
            transport = mount.transports[-1]
            if (server := self._peer(transport)) and server.is_in_grace:
                server.filed |= {(n, transport.socket.reached, self.address) for n in mount.locks}
