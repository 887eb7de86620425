"""ONC RPC (RFC 5531) over one TCP connection, with a deadline on every call."""

import errno
import fcntl
import random
import select
import socket
import struct
import sys
import termios
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Optional

from guestinit.errors import GuestinitError
from guestinit.model import OWN_FIREWALL, ROOT_USER, User, is_address
from guestinit.nfs.ports import probe_ports
from guestinit.nfs.xdr import MalformedError, Reader, opaque, u32
from guestinit.runtime import routes

REPLY_TIMEOUT = 5.0  # for a host that has acknowledged the request, and so is slow but there
_MOST_BYTES = 1 << 18
_LAST_FRAGMENT = 1 << 31
_AUTH_TOOWEAK = 5
NO_AUTH = u32(0, 0)
_SYN, _RAW_TCP = 2, (socket.SOCK_RAW, socket.IPPROTO_TCP)

# A zone sets this. Its relay cannot tell us from the kernel, and must not be taken for a server.
is_relayed: Callable[[str], bool] = lambda _: False  # noqa: E731


class SilentError(GuestinitError):
    """No answer came."""


class ResetError(SilentError):
    """The host has dropped the connection, and with it any call that was waiting there."""


class ClosedError(ResetError):
    """The host is there, and nothing listens on this port."""


class UnavailableError(GuestinitError):
    """The server does not have this program or version."""


class RefusedError(GuestinitError):
    """The server understood, and said no."""


class UnauthenticatedError(RefusedError):
    """It does not accept the call's credentials."""


class WrongSecurityError(RefusedError):
    def __str__(self) -> str:
        return "it exports that path with another `sec` or `xprtsec`"


class CredentialsError(GuestinitError):
    """We lack what the kernel may have. It is no refusal, which a proof would pass over."""


class RejectedError(GuestinitError):
    """We have credentials, and no handshake with this server succeeds."""


def _credentials(user: User) -> bytes:
    return u32(1) + opaque(u32(0) + opaque(b"guestinit") + u32(*user, 0))


def _append(body: bytes, _header: bytes) -> bytes:
    return body


def verifier(record: bytes) -> bytes:
    """Of a reply that was accepted."""
    return Reader(record[16:]).opaque()


def decode_reply(xid: int, record: bytes) -> Reader:
    """Checks the header, and returns a reader that stands at the results."""
    reply = Reader(record)
    if (reply.u32(), reply.u32()) != (xid, 1):
        raise MalformedError("its reply does not belong to the call")
    if reply.u32() != 0:
        if (reply.u32(), reply.u32()) == (1, _AUTH_TOOWEAK):
            raise WrongSecurityError
        raise UnauthenticatedError("it denies this guest access")
    reply.u32(), reply.opaque()  # the verifier
    status = reply.u32()
    if status in (1, 2):
        raise UnavailableError("it does not offer this NFS version")
    if status != 0:
        raise RefusedError(f"it failed the call (RPC status {status})")
    return reply


class Caller(ABC):
    address: str
    timeout: float
    is_one_user = False  # whichever user a call names

    def call(
        self,
        program: int,
        version: int,
        procedure: int,
        arguments: bytes = b"",
        user: User = ROOT_USER,
    ) -> Reader:
        return self.calls(program, version, procedure, [arguments], user)[0]

    @abstractmethod
    def calls(
        self,
        program: int,
        version: int,
        procedure: int,
        arguments: Sequence[bytes],
        user: User = ROOT_USER,
    ) -> list[Reader]:
        """Sends them together, as the kernel would. The server may reply in any order."""


class Connection(Caller):
    def __init__(self, address: str, port: int, timeout: float) -> None:
        """`timeout` is how long the host may take to acknowledge a packet."""
        self.address = address
        self.timeout = timeout
        self.port = port
        self._xid = random.getrandbits(31)
        began = time.monotonic()
        try:
            self._socket = connect(address, port, timeout)
        except OSError as error:
            silence = _silence(error)
            if is_address(address) and is_blocked_here(address, port):
                silence = type(silence)(OWN_FIREWALL)
            raise silence from error
        # The quickest exchange so far, since a slow server or a lost packet is no long path.
        self.round_trip = time.monotonic() - began

    def calls(
        self,
        program: int,
        version: int,
        procedure: int,
        arguments: Sequence[bytes],
        user: User = ROOT_USER,
    ) -> list[Reader]:
        head = (_credentials(user) if procedure else NO_AUTH) + NO_AUTH
        bodies = [partial(_append, head + each) for each in arguments]
        return [decode_reply(*r) for r in self.exchange((program, version, procedure), bodies)]

    def exchange(
        self, procedure: tuple[int, int, int], bodies: Sequence[Callable[[bytes], bytes]]
    ) -> list[tuple[int, bytes]]:
        """Each body is made from its call's header. Returns each call's id with its reply."""
        calls = {}
        for body in bodies:
            self._xid = (self._xid + 1) & 0xFFFFFFFF
            header = u32(self._xid, 0, 2, *procedure)
            calls[self._xid] = header + body(header)
        sent = (u32(_LAST_FRAGMENT | len(call)) + call for call in calls.values())
        began = time.monotonic()
        deadline, records = began + REPLY_TIMEOUT, {}
        try:
            self._socket.settimeout(REPLY_TIMEOUT)
            self._socket.sendall(b"".join(sent))
            self._require_host()
            for _ in calls:
                record = self._receive_record(deadline)
                records[int.from_bytes(record[:4], "big")] = record
                deadline = time.monotonic() + REPLY_TIMEOUT
        except OSError as error:
            raise _silence(error) from error
        if calls:
            self.round_trip = min(self.round_trip, time.monotonic() - began)
        return [(xid, records.get(xid, record)) for xid in calls]

    def wrap(self, layer: Callable[[socket.socket], socket.socket]) -> None:
        self._socket = layer(self._socket)

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def _require_host(self) -> None:
        """One that is only slow has acknowledged the request. A zone's TCP does not tell of that,
        so there it must take a new connection."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        if poller.poll(self.timeout * 1000):
            return
        try:
            unacknowledged = fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4))
        except OSError:
            connect(self.address, self.port, self.timeout).close()
        else:
            if any(unacknowledged):
                raise socket.timeout

    def _receive_record(self, deadline: float) -> bytes:
        record, marker = b"", 0
        while not marker & _LAST_FRAGMENT:
            marker = int.from_bytes(self._receive(4, deadline), "big")
            size = marker & ~_LAST_FRAGMENT
            if len(record) + size > _MOST_BYTES:
                raise MalformedError("its reply is too large to be NFS")
            record += self._receive(size, deadline)
        return record

    def _receive(self, size: int, deadline: float) -> bytes:
        received = b""
        while len(received) < size:
            if (left := deadline - time.monotonic()) <= 0:
                raise socket.timeout
            self._socket.settimeout(left)
            if not (chunk := self._socket.recv(size - len(received))):
                raise ResetError("it closed the connection")
            received += chunk
        return received


def connect(address: str, port: int, timeout: float) -> socket.socket:
    for source_port in random.sample(probe_ports()[1:], 8):
        try:
            return _connect(source_port, address, port, timeout)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EADDRINUSE, errno.EADDRNOTAVAIL):
                raise
    return _connect(0, address, port, timeout)  # for a caller that is not root


def is_blocked_here(address: str, port: int) -> Optional[bool]:
    """Whether this guest's firewall stops a connection, which Linux tells a raw socket and hides
    from `connect`. The packet has no checksum, so nothing answers it. None without root."""
    if sys.platform != "linux":
        return False
    # This port makes no connection, so that what a firewall notes of its packets can spoil none.
    trial = probe_ports()[0]
    with suppress(OSError), socket.socket(routes.family(address), *_RAW_TCP) as sock:
        return is_dropped(sock, struct.pack(">HH8xBB6x", trial, port, 5 << 4, _SYN), address)
    return None


def is_dropped(sock: socket.socket, packet: bytes, address: str, port: int = 0) -> bool:
    try:
        sock.sendto(packet, socket.MSG_DONTWAIT, (address, port))
    except OSError as error:
        return error.errno == errno.EPERM
    return False


def _connect(source_port: int, address: str, port: int, timeout: float) -> socket.socket:
    with socket.socket(routes.family(address), socket.SOCK_STREAM) as sock:
        sock.settimeout(timeout)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # Closing with a reset leaves no TIME_WAIT to use up our few ports.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        with suppress(AttributeError, OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(REPLY_TIMEOUT * 1000))
        sock.bind(("", source_port))
        sock.connect((address, port))
        if is_relayed(address):
            raise OSError(errno.ECONNREFUSED, "a relay has that address")
        return sock.dup()


def _silence(error: OSError) -> SilentError:
    if error.errno in (errno.ENETUNREACH, errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
        return SilentError("no route: this guest lacks the network that this address is on")
    if error.errno == errno.ECONNREFUSED:
        return ClosedError("nothing serves NFS there")
    is_reset = error.errno in (errno.ECONNRESET, errno.EPIPE)
    return (ResetError if is_reset else SilentError)("it does not answer")
