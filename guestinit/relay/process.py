"""The relay itself: `python -IS process.py FOLDER`.

It runs alone, so that it is small and outlives an upgrade, and so imports nothing of guestinit's.
In FOLDER it keeps its table, from which it starts again, and a socket on which it takes changes.
"""

import json
import os
import select
import socket
import struct
import sys
import threading
import time
from contextlib import ExitStack, suppress

TABLE, CONTROL = "relays.json", "control/socket"
_NFS, _PORTMAPPER, _FIRST_UNRESERVED = 2049, 111, 1024
_SOURCE_PORTS = range(512, 640)
_MOST_LINKS, _MOST_UNRESERVED = 32, 4
_BUFFER = 128 * 1024
_TIMEOUT = 10  # seconds, to connect, and for a ping or the portmapper to answer
_PATIENCE = 30  # seconds for which a link waits, and a sentry stays idle
_PING = struct.pack(">11I", 1 << 31 | 40, 1, 0, 2, 100003, 3, 0, 0, 0, 0, 0)  # NFS's NULL call


class Sentry:
    """An idle connection to a server. If it was made before a proof began and still answers, it
    leads to the server that was proven: any other would have reset it."""

    def __init__(self, target: str, port: int) -> None:
        self.at, self.is_wanted = (target, port), True
        self.proven = 0.0  # when the latest proof began, by time.monotonic()
        self.nudge = threading.Event()
        self._seen, self._news = 0.0, threading.Condition()
        threading.Thread(target=self._run).start()

    def require_proven(self) -> None:
        asked = time.monotonic()
        self.nudge.set()
        with self._news:
            if not self._news.wait_for(lambda: self._seen >= asked, _PATIENCE):
                raise OSError("the server has not been proven")

    def _run(self) -> None:
        while self.is_wanted:
            with suppress(OSError, struct.error), socket.create_connection(self.at, 3) as sock:
                self._keep(sock, time.monotonic())
            self.proven = min(self.proven, time.monotonic())  # a move's is dated a little ahead
            time.sleep(0.5)

    def _keep(self, sock: socket.socket, made: float) -> None:
        sock.settimeout(_TIMEOUT)
        with sock.makefile("rb") as replies:
            while self.is_wanted:
                self.nudge.clear()
                asked, is_proven = time.monotonic(), made < self.proven
                sock.sendall(_PING)
                replies.read(struct.unpack(">2xH", replies.read(4))[0])
                with self._news:
                    self._seen = asked if is_proven else 0
                    self._news.notify_all()
                self.nudge.wait(_PATIENCE)


class Link:
    """One connection of the kernel's, and ours to the server."""

    def __init__(self, client: socket.socket, is_reserved: bool) -> None:
        self.address, self.port = client.getsockname()[:2]
        self.is_reserved, self.is_open = is_reserved, True
        self._client, self._server = client, _socket(self.address)

    def run(self, sentry: Sentry) -> None:
        """The kernel is kept waiting, since illumos sleeps for 10 s after a failed connection."""
        # A thread that cannot be started is a RuntimeError.
        with self._client, self._server, suppress(OSError, RuntimeError):
            sentry.require_proven()
            self._connect(sentry.at[0])
            sentry.require_proven()  # so it was that server which took the connection
            for end in (self._client, self._server):
                end.settimeout(_TIMEOUT if self.port == _PORTMAPPER else None)
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=self._copy, args=(self._server, self._client))
            replies.start()
            self._copy(self._client, self._server)
            replies.join()
        self.is_open = False

    def end(self) -> None:
        """The kernel connects again, and repeats the calls that had no answer."""
        self.is_open = False
        for end in (self._client, self._server):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _connect(self, target: str) -> None:
        """A reserved port is a credential, so only a caller that has one is lent one."""
        sources = _SOURCE_PORTS if self.is_reserved else [0]
        if not any(_binds(self._server, "", source) for source in sources):
            raise OSError("no reserved port is free")
        self._server.settimeout(_TIMEOUT)
        self._server.connect((target, self.port))

    def _copy(self, source: socket.socket, sink: socket.socket) -> None:
        buffer = memoryview(bytearray(_BUFFER))
        with suppress(OSError):
            while self.is_open and (size := source.recv_into(buffer)):
                sink.sendall(buffer[:size])
        self.end()


class Relay:
    def __init__(self, folder: str) -> None:
        self._table, self._path = os.path.join(folder, TABLE), os.path.join(folder, CONTROL)
        self._sentries: dict[str, Sentry] = {}  # by the address that is relayed
        self._listeners: dict[tuple[str, int], socket.socket] = {}
        self._links: list[Link] = []
        self._control = socket.socket(socket.AF_UNIX)

    def serve(self) -> None:
        with suppress(OSError, ValueError, LookupError), open(self._table) as file:
            for address, relay in json.load(file)["relays"].items():
                with suppress(OSError):  # the address has gone, as after a reboot
                    self._point(address, relay["target"], relay["ports"], relay.get("nfs", _NFS))
        self._open_files()
        while True:
            for ready in select.select([self._control, *self._listeners.values()], [], [], 1)[0]:
                with suppress(OSError, ValueError, LookupError, RuntimeError):
                    connection, peer = ready.accept()
                    if ready is self._control:
                        self._obey(connection)
                    else:
                        self._admit(connection, *peer[:2])
            if not (os.path.exists(self._table) and os.path.exists(self._path)):
                with suppress(OSError):
                    self._open_files()

    def _admit(self, client: socket.socket, peer: str, port: int) -> None:
        """Only the kernel and root can have a reserved port. A portmapper is asked from any."""
        link = Link(client, port < _FIRST_UNRESERVED)
        self._links = [each for each in self._links if each.is_open]
        alike = sum(each.is_reserved == link.is_reserved for each in self._links)
        has_room = alike < (_MOST_LINKS if link.is_reserved else _MOST_UNRESERVED)
        with _socket(peer) as trial:
            is_local = _binds(trial, peer, 0)
        if has_room and is_local and (link.is_reserved or link.port == _PORTMAPPER):
            threading.Thread(target=link.run, args=[self._sentries[link.address]]).start()
            self._links.append(link)
        else:
            client.close()

    def _obey(self, connection: socket.socket) -> None:
        with connection:
            connection.settimeout(2)
            request, failure = json.loads(connection.makefile("rb").readline(4096)), None
            try:
                self._point(*(request[key] for key in ("address", "target", "ports", "nfs")))
                self._save()
            except OSError as error:
                failure = str(error)
            if not failure and (sentry := self._sentries.get(request["address"])):
                sentry.proven = 0 if request["is_closed"] else max(sentry.proven, request["proven"])
                sentry.nudge.set()
            connection.sendall(json.dumps({"error": failure}).encode())

    def _point(self, address: str, target: str, ports: list[int], nfs: int) -> None:
        """With no ports, it stops relaying that address."""
        wanted = {(address, port) for port in ports}
        with ExitStack() as undo:
            new = {at: undo.enter_context(_listen(at)) for at in wanted - self._listeners.keys()}
            undo.pop_all()
        for at in [at for at in self._listeners if at[0] == address and at not in wanted]:
            self._listeners.pop(at).close()
        self._listeners.update(new)
        if address in self._sentries and self._sentries[address].at != (target, nfs):
            self._sentries.pop(address).is_wanted = False
        for link in self._links:
            if link.address == address and not (address in self._sentries and link.port in ports):
                link.end()
        if ports and address not in self._sentries:
            self._sentries[address] = Sentry(target, nfs)

    def _open_files(self) -> None:
        # illumos does not check a socket's own mode.
        os.makedirs(os.path.dirname(self._table), 0o755, exist_ok=True)
        os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
        with suppress(FileNotFoundError):
            os.unlink(self._path)
        self._control.close()
        self._control = socket.socket(socket.AF_UNIX)
        self._control.bind(self._path)
        self._control.listen()
        self._save()

    def _save(self) -> None:
        relays = {}
        for address, sentry in self._sentries.items():
            ports = [port for at, port in self._listeners if at == address]
            relays[address] = {"target": sentry.at[0], "ports": ports, "nfs": sentry.at[1]}
        about = {"format": 1, "owner": "relay", "pid": os.getpid(), "is_fence": True}
        with open(f"{self._table}.new", "w") as file:
            json.dump({**about, "relays": relays}, file)
        os.replace(f"{self._table}.new", self._table)


def _socket(address: str) -> socket.socket:
    sock = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    # Closing with a reset leaves no TIME_WAIT to use up the reserved ports.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    return sock


def _listen(at: tuple[str, int]) -> socket.socket:
    sock = _socket(at[0])
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(at)
        sock.listen(16)
        sock.setblocking(False)
    except OSError as error:
        sock.close()
        raise OSError(f"it cannot listen on port {at[1]}: {error.strerror}") from None
    return sock


def _binds(sock: socket.socket, address: str, port: int) -> bool:
    with suppress(OSError):
        sock.bind((address, port))
        return True
    return False


if __name__ == "__main__":
    os.chdir("/")
    os.umask(0o022)
    Relay(sys.argv[1]).serve()
