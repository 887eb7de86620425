"""Ends the connections to an address that has just become the zone's own. Left alone, each would
wait for its next retransmission, up to a minute."""

import fcntl
import socket
import struct
from array import array
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from guestinit.runtime import routes

_I_STR, _TCP_IOC_ABORT_CONN = 0x5308, 0x545B
_ABORT_CONN = struct.Struct("256s256s3i")  # the two ends, a range of states, and a zone
_SYN_SENT, _TIME_WAIT, _ALL_ZONES, _SECONDS = -2, 6, -1, 5
_SYN_WITH_OPTIONS = 8 << 12 | 2
_TIMESTAMP = bytes([1, 1, 8, 10]) + bytes(8)


def abort(root: Path, address: str) -> None:
    """In a native zone, which has an ioctl for it."""
    family = struct.pack("H", routes.family(address))
    remote = family + bytes(6 if ":" in address else 2) + ip_address(address).packed
    request = array("B", _ABORT_CONN.pack(family, remote, _SYN_SENT, _TIME_WAIT, _ALL_ZONES))
    where, size = request.buffer_info()
    with open(root / "dev/tcp", "rb", 0) as tcp, suppress(FileNotFoundError):  # there was none
        fcntl.ioctl(tcp, _I_STR, struct.pack("3iP", _TCP_IOC_ABORT_CONN, _SECONDS, size, where))


def provoke(root: Path, address: str) -> None:
    """In LX. A stray segment from the server's end makes a connection answer, and the zone resets
    that answer. illumos ignores one with no timestamp, and sends only 40 resets a second."""
    ours = ip_address(address).packed
    rows = (root / "proc/net" / ("tcp6" if ":" in address else "tcp")).read_text().splitlines()
    ends = [(*_socket(row.split()[1]), *_socket(row.split()[2])) for row in rows[1:]]
    with socket.socket(routes.family(address), socket.SOCK_RAW, socket.IPPROTO_TCP) as sock:
        sock.bind((address, 0))
        for source_port, source, port, peer in sorted(ends):  # the kernel's come first
            if peer == ours != source:
                head = struct.pack(">HH8xH2x", port, source_port, _SYN_WITH_OPTIONS)
                # Words add up alike in a long number: the checksum is the rest of a division.
                total = int.from_bytes(ours + source + head + _TIMESTAMP, "big")
                checksum = -(total + socket.IPPROTO_TCP + 32) % 0xFFFF
                segment = head + struct.pack(">H2x", checksum) + _TIMESTAMP
                sock.sendto(segment, (str(ip_address(source)), 0))


def _socket(text: str) -> tuple[int, bytes]:
    """The address is in words of this machine's byte order."""
    words, port = text.split(":")
    numbers = array("I", (int(words[at : at + 8], 16) for at in range(0, len(words), 8)))
    return int(port, 16), numbers.tobytes()
