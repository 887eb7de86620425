"""Ends the kernel's connections to an address that has just become the zone's own.

Left alone, each would wait for its next retransmission, up to a minute. A stray segment from the
server's end makes it answer at once, and the zone resets that answer (RFC 793, on half-open
connections). illumos has an ioctl for this, but LX does not offer it.
"""

import socket
import struct
from ipaddress import ip_address

from guestinit.model import PROBE_PORTS
from guestinit.runtime import routes

_RESERVED = range(1023, 511, -1)
_HEADER = struct.Struct(">HHIIBBHHH")
_SYN = 2


def wake(source: str, address: str, port: int) -> None:
    """`source` is where the zone reached `address` from, before it took it."""
    pseudo = ip_address(address).packed + ip_address(source).packed
    common = sum(struct.unpack(f">{len(pseudo) // 2}H", pseudo))
    common += socket.IPPROTO_TCP + _HEADER.size + port + (5 << 12 | _SYN)
    with socket.socket(routes.family(address), socket.SOCK_RAW, socket.IPPROTO_TCP) as sock:
        sock.bind((address, 0))
        for theirs in (each for each in _RESERVED if each not in PROBE_PORTS):
            checksum = -(common + theirs) % 0xFFFF
            sock.sendto(_HEADER.pack(port, theirs, 0, 0, 5 << 4, _SYN, 0, checksum, 0), (source, 0))
