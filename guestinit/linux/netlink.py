"""One request over a bare netlink socket. Importing pyroute2 takes longer than a whole move."""

import os
import socket
import struct
from collections.abc import Iterator

ACK, DUMP = 0x4, 0x300
_REQUEST = 0x1
_ERROR, _DONE = 2, 3
_HEADER = struct.Struct("=IHHII")


def exchange(protocol: int, kind: int, flags: int, request: bytes) -> Iterator[tuple[int, bytes]]:
    """Each reply's flags and body. The closing one has no body, or raises OSError."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as sock:
        sock.settimeout(5)
        sock.send(_HEADER.pack(_HEADER.size + len(request), kind, _REQUEST | flags, 0, 0) + request)
        while True:
            data, offset = sock.recv(65536), 0
            while offset < len(data):
                length, reply_kind, reply_flags = _HEADER.unpack_from(data, offset)[:3]
                body = data[offset + _HEADER.size : offset + length]
                if reply_kind in (_ERROR, _DONE):
                    if code := -struct.unpack_from("=i", body)[0]:
                        raise OSError(code, os.strerror(code))
                    yield reply_flags, b""
                    return
                yield reply_flags, body
                offset += length + -length % 4
