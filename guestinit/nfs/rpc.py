"""ONC RPC (RFC 5531) over one TCP connection, with a deadline on every call."""

import contextlib
import errno
import fcntl
import random
import select
import socket
import struct
import sys
import termios
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Optional

from guestinit.errors import GuestinitError
from guestinit.model import OWN_FIREWALL, PROBE_PORTS, ROOT_USER, User, is_address
from guestinit.nfs.xdr import MalformedError, Reader, opaque, u32
from guestinit.runtime import routes

REPLY_TIMEOUT = 5.0  # for a host that has acknowledged the request, and so is slow but there
_MOST_BYTES = 1 << 18
_LAST_FRAGMENT = 1 << 31
_AUTH_TOOWEAK = 5
_NO_AUTH = u32(0, 0)
# One port makes no connection, so that what a firewall notes of its packets can spoil none.
_TRIAL_PORT, *_SOURCE_PORTS = PROBE_PORTS
_SYN = 2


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


class KerberosError(RefusedError):
    """The export wants stronger credentials than AUTH_SYS."""


@lru_cache(maxsize=8)
def _auth_sys(user: User) -> bytes:
    return u32(1) + opaque(u32(0) + opaque(b"guestinit") + u32(*user, 0))


def encode_call(
    xid: int, program: int, version: int, procedure: int, arguments: bytes, user: User
) -> bytes:
    credentials = _auth_sys(user) if procedure else _NO_AUTH
    call = u32(xid, 0, 2, program, version, procedure) + credentials + _NO_AUTH + arguments
    return u32(_LAST_FRAGMENT | len(call)) + call


def decode_reply(xid: int, record: bytes) -> Reader:
    """Checks the header, and returns a reader that stands at the results."""
    reply = Reader(record)
    if (reply.u32(), reply.u32()) != (xid, 1):
        raise MalformedError("its reply does not belong to the call")
    if reply.u32() != 0:
        if (reply.u32(), reply.u32()) == (1, _AUTH_TOOWEAK):
            raise KerberosError("it wants stronger credentials than AUTH_SYS")
        raise RefusedError("it denies this guest access")
    reply.u32(), reply.opaque()  # the verifier
    status = reply.u32()
    if status in (1, 2):
        raise UnavailableError("it does not offer this NFS version")
    if status != 0:
        raise RefusedError(f"it failed the call (RPC status {status})")
    return reply


class Connection:
    def __init__(self, address: str, port: int, timeout: float) -> None:
        """`timeout` is how long the host may take to acknowledge a packet."""
        self.address = address
        self.timeout = timeout
        self._port = port
        self._xid = random.getrandbits(31)
        self._received = bytearray()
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

    def call(
        self,
        program: int,
        version: int,
        procedure: int,
        arguments: bytes = b"",
        user: User = ROOT_USER,
    ) -> Reader:
        return self.calls(program, version, procedure, [arguments], user)[0]

    def calls(
        self,
        program: int,
        version: int,
        procedure: int,
        arguments: Sequence[bytes],
        user: User = ROOT_USER,
    ) -> list[Reader]:
        """Sends them together, as the kernel would. The server may reply in any order."""
        calls = {(self._xid + n) & 0xFFFFFFFF: each for n, each in enumerate(arguments, 1)}
        self._xid += len(calls)
        sent = (encode_call(xid, program, version, procedure, calls[xid], user) for xid in calls)
        began = time.monotonic()
        deadline, records = began + REPLY_TIMEOUT, {}
        try:
            self._socket.settimeout(REPLY_TIMEOUT)
            self._socket.sendall(b"".join(sent))
            if not self._is_answering():
                self._require_host()
            for _ in calls:
                record = self._receive_record(deadline)
                records[int.from_bytes(record[:4], "big")] = record
                deadline = time.monotonic() + REPLY_TIMEOUT
        except OSError as error:
            raise _silence(error) from error
        if calls:
            self.round_trip = min(self.round_trip, time.monotonic() - began)
        return [decode_reply(xid, records.get(xid, record)) for xid in calls]

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def _is_answering(self) -> bool:
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return bool(poller.poll(self.timeout * 1000))

    def _require_host(self) -> None:
        """One that is only slow has acknowledged the request. A zone's TCP does not tell of that,
        so there it must take a new connection."""
        if not _has_user_timeout(self._socket):
            connect(self.address, self._port, self.timeout).close()
        elif any(fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4))):
            raise socket.timeout

    def _receive_record(self, deadline: float) -> bytes:
        record, marker = bytearray(), 0
        while not marker & _LAST_FRAGMENT:
            marker = int.from_bytes(self._receive(4, deadline), "big")
            size = marker & ~_LAST_FRAGMENT
            if len(record) + size > _MOST_BYTES:
                raise MalformedError("its reply is too large to be NFS")
            record += self._receive(size, deadline)
        return bytes(record)

    def _receive(self, size: int, deadline: float) -> bytearray:
        while len(self._received) < size:
            left = deadline - time.monotonic()
            if left <= 0:
                raise socket.timeout
            self._socket.settimeout(left)
            chunk = self._socket.recv(1 << 14)
            if not chunk:
                raise ResetError("it closed the connection")
            self._received += chunk
        taken = self._received[:size]
        del self._received[:size]
        return taken


def connect(address: str, port: int, timeout: float) -> socket.socket:
    # Port 0 comes last, for a caller that is not root.
    for source_port in [*random.sample(_SOURCE_PORTS, 8), 0]:
        sock = socket.socket(routes.family(address), socket.SOCK_STREAM)
        try:
            _tune(sock, timeout)
            sock.bind(("", source_port))
            sock.connect((address, port))
        except OSError as error:
            sock.close()
            taken = error.errno in (errno.EACCES, errno.EADDRINUSE, errno.EADDRNOTAVAIL)
            if not (taken and source_port):
                raise
        else:
            break
    return sock


def is_blocked_here(address: str, port: int) -> Optional[bool]:
    """Whether this guest's firewall stops a connection, which Linux tells a raw socket and hides
    from `connect`. The packet has no checksum, so nothing answers it. None without root."""
    if sys.platform != "linux":
        return False
    try:
        sock = socket.socket(routes.family(address), socket.SOCK_RAW, socket.IPPROTO_TCP)
    except OSError:
        return None
    with sock:
        sock.setblocking(False)
        try:
            sock.sendto(struct.pack(">HH8xBB6x", _TRIAL_PORT, port, 5 << 4, _SYN), (address, 0))
        except OSError as error:
            return error.errno == errno.EPERM
    return False


def _tune(sock: socket.socket, timeout: float) -> None:
    sock.settimeout(timeout)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    # Closing with a reset leaves no TIME_WAIT to use up our few ports.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    with contextlib.suppress(AttributeError, OSError):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(REPLY_TIMEOUT * 1000))


def _has_user_timeout(sock: socket.socket) -> bool:
    with contextlib.suppress(AttributeError, OSError):
        return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) > 0
    return False


def _silence(error: OSError) -> SilentError:
    if error.errno in (errno.ENETUNREACH, errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
        return SilentError("no route: this guest lacks the network that this address is on")
    if error.errno == errno.ECONNREFUSED:
        return ClosedError("nothing serves NFS there")
    is_reset = error.errno in (errno.ECONNRESET, errno.EPIPE)
    return (ResetError if is_reset else SilentError)("it does not answer")
