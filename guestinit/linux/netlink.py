"""Netlink requests, for the middle of a move. pyroute2 takes seconds to load on a busy guest."""

import errno
import os
import socket
import struct
from collections.abc import Iterator

SOCK_DIAG, NETFILTER = 4, 12  # protocols
ACK, DUMP = 0x5, 0x301  # what a request asks for

_ERROR, _DONE = 2, 3
_HEADER = struct.Struct("=IHH8x")
_KIND = 0x3FFF  # the rest of an attribute's type is flags


def exchange(protocol: int, kind: int, flags: int, body: bytes) -> Iterator[bytes]:
    """The bodies of the replies."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as sock:
        sock.settimeout(5)
        sock.send(_HEADER.pack(_HEADER.size + len(body), kind, flags) + body)
        while data := memoryview(sock.recv(65536)):
            while data:
                length, reply, _ = _HEADER.unpack_from(data)
                if reply in (_ERROR, _DONE):
                    code = -struct.unpack_from("=i", data, _HEADER.size)[0]
                    # ENOENT: the thing has gone by itself, or the kernel lacks this family.
                    if code not in (0, errno.ENOENT):
                        raise OSError(code, os.strerror(code))
                    return
                yield bytes(data[_HEADER.size : length])
                data = data[length + -length % 4 :]


def attributes(data: bytes) -> dict[int, bytes]:
    found = {}
    while data:
        length, kind = struct.unpack_from("=HH", data)
        found[kind & _KIND] = data[4:length]
        data = data[length + -length % 4 :]
    return found


def attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("=HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)
