"""A conversation with the metadata service, in which every exchange has a deadline."""

import contextlib
import os
import select
import time
from collections import deque
from collections.abc import Iterator
from typing import Optional

from guestinit.mdata import protocol
from guestinit.mdata.protocol import MetadataError, TooLargeError
from guestinit.mdata.transport import serial_port, unix_socket

TIMEOUT = 5.0
# Each byte that arrives buys a little more time, so the largest value can cross a slow line
# (115,200 baud is 11,520 bytes a second) while a drip still runs out.
SLOWEST_RATE = 4000
MAX_DISCARD = 16 << 20  # how much of an oversized or foreign reply is read past
QUIET = 0.1


@contextlib.contextmanager
def connect(transport: str, timeout: float = TIMEOUT) -> Iterator["Client"]:
    """`transport` is `unix:PATH` or `serial:PATH`. Every failure is a MetadataError."""
    kind, _, path = transport.partition(":")
    shared = kind == "serial"
    try:
        with (serial_port if shared else unix_socket)(path, timeout) as descriptor:
            yield Client(descriptor, shared, timeout)
    except OSError as error:
        raise MetadataError(error.strerror or str(error)) from error


class Client:
    def __init__(self, descriptor: int, shared: bool, timeout: float) -> None:
        self._descriptor = descriptor
        self._shared = shared
        self._timeout = timeout
        self._splitter = protocol.Lines()
        self._lines: deque[bytes] = deque()
        self._sent = 0.0
        self._received = 0
        self._v2 = self._join() if shared else self._negotiate()

    def get(self, key: str) -> Optional[bytes]:
        """The value, or None if there is no such key."""
        lines, request_id = iter(self._line, None), os.urandom(4).hex().encode()
        if not self._v2:
            self._send(b"GET %s\n" % key.encode())
            return protocol.v1_value(lines)
        self._send(protocol.v2_request(key, request_id))
        return protocol.v2_value(lines, request_id, self._shared)

    def _negotiate(self) -> bool:
        self._send(protocol.NEGOTIATE)
        return self._line().rstrip() == protocol.V2_OK

    def _join(self) -> bool:
        """Negotiates on a line that a killed client may have left in any state.

        The newline ends a half-written request. With V2, leftovers need no draining, as they
        carry other request ids. Only V1 has to wait for a quiet line.
        """
        self._send(b"\n" + protocol.NEGOTIATE)
        line = self._line()
        while not line.rstrip().endswith(protocol.V2_OK):
            refusal = line.endswith((protocol.FAILURE, protocol.INVALID_COMMAND))
            if refusal and not self._lines and not self._ready(select.POLLIN, QUIET):
                return self._resync()
            line = self._line()
        return True

    def _resync(self) -> bool:
        """The platform's own procedure."""
        for _ in range(3):
            self._drain()
            self._send(b"\n")
            if (line := self._line()) == protocol.INVALID_COMMAND:
                self._drain()
                return self._negotiate()
        raise MetadataError(f"the port is out of step: it said {protocol.excerpt(line)}")

    def _drain(self) -> None:
        while self._ready(select.POLLIN, QUIET):
            self._receive()
            self._lines.clear()
        self._lines.clear()
        self._splitter = protocol.Lines()

    def _send(self, request: bytes) -> None:
        self._sent, self._received = time.monotonic(), 0
        while request:
            self._await(select.POLLOUT)
            with contextlib.suppress(BlockingIOError):
                request = request[os.write(self._descriptor, request) :]

    def _line(self) -> bytes:
        while not self._lines:
            self._receive()
        return self._lines.popleft()

    def _receive(self) -> None:
        self._await(select.POLLIN)
        try:
            data = os.read(self._descriptor, 1 << 16)
        except BlockingIOError:
            return
        if not data:
            raise MetadataError("the host closed the connection")
        self._received += len(data)
        if self._received > MAX_DISCARD:
            raise MetadataError(str(TooLargeError()))
        self._lines.extend(self._splitter.feed(data))

    def _await(self, event: int) -> None:
        allowed = self._timeout + min(self._received, protocol.MAX_LINE) / SLOWEST_RATE
        left = self._sent + allowed - time.monotonic()
        # A large reply earns time to keep coming, not to stop.
        if left > 0 and self._ready(event, min(left, self._timeout)):
            return
        if self._splitter.overflowing:
            raise MetadataError(str(TooLargeError()))
        what = "complete reply" if self._received else "reply"
        raise MetadataError(f"no {what} within {self._timeout:g} s")

    def _ready(self, event: int, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self._descriptor, event)
        return bool(poller.poll(seconds * 1000))
