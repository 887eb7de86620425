"""Asks a link whether an address is taken, and tells it when we have taken one.

This is RFC 5227 for IPv4 and RFC 4862 for IPv6, at a quicker pace. The kernel does nothing of the
kind for IPv4, and for IPv6 only once the address is added and only where `accept_dad` is set.
"""

import contextlib
import socket
import struct
import time
from collections.abc import Iterator
from typing import Optional

from guestinit.addresses.model import IP, Link

PROBES = 3
PROBE_GAP = 0.2

_ARP, _IPV6 = 0x0806, 0x86DD
_ARP_PACKET = struct.Struct("!HHBBH6s4s6s4s")
_REQUEST, _REPLY = 1, 2
_SOLICIT, _ADVERTISE = 135, 136
_OVERRIDE = 0x20
_TARGET_MAC, _NONCE = 2, 14
_EVERYONE = b"\xff" * 6
_ALL_NODES = socket.inet_pton(socket.AF_INET6, "ff02::1")
_SOLICITED = socket.inet_pton(socket.AF_INET6, "ff02::1:ff00:0")[:13]


def find_holder(link: Link, ip: IP) -> Optional[str]:
    """Describes whoever has or wants the address."""
    if not link.mac:
        return None
    read = _read_arp if ip.version == 4 else _read_nd
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as sender, _listen(link, ip) as heard:
        for _ in range(PROBES):
            _probe(sender, link, ip)
            end = time.monotonic() + PROBE_GAP
            with contextlib.suppress(socket.timeout):
                while (left := end - time.monotonic()) > 0:
                    heard.settimeout(left)
                    if holder := read(heard.recv(256), ip, _mac(link)):
                        return holder
    return None


def announce(link: Link, ip: IP) -> None:
    """Makes neighbours that knew the address's last holder send to us."""
    if not link.mac:
        return
    mac = _mac(link)
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as sender:
        # Some routers heed only requests, and others only replies.
        for operation in (_REQUEST, _REPLY):
            if ip.version == 4:
                _send_arp(sender, link, operation, ip.packed, ip.packed)
            else:
                message = _nd(_ADVERTISE, _OVERRIDE, ip, _TARGET_MAC, mac)
                _send_nd(sender, link, ip.packed, _ALL_NODES, message)


def _probe(sender: socket.socket, link: Link, ip: IP) -> None:
    if ip.version == 4:
        _send_arp(sender, link, _REQUEST, bytes(4), ip.packed)
    else:
        # The nonce tells our own probe from another's, should the link reflect it.
        message = _nd(_SOLICIT, 0, ip, _NONCE, _mac(link))
        _send_nd(sender, link, bytes(16), _SOLICITED + ip.packed[13:], message)


@contextlib.contextmanager
def _listen(link: Link, ip: IP) -> Iterator[socket.socket]:
    if ip.version == 4:
        with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as listener:
            listener.bind((link.name, _ARP))
            yield listener
    else:
        with socket.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, link.name.encode())
            membership = _SOLICITED + ip.packed[13:] + struct.pack("=I", link.ifindex)
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, membership)
            yield listener


def _read_arp(packet: bytes, ip: IP, own: bytes) -> Optional[str]:
    if len(packet) < _ARP_PACKET.size:
        return None
    mac, source, _, target = _ARP_PACKET.unpack_from(packet)[5:]
    claimed = source if any(source) else target  # a probe has no source
    return mac.hex(":") if claimed == ip.packed and mac != own else None


def _read_nd(message: bytes, ip: IP, own: bytes) -> Optional[str]:
    if message[8:24] != ip.packed or message[26:32] == own:
        return None
    option = message[24:25]
    # A solicitation that gives the sender's MAC only looks for the address; it is no probe.
    if message[0] == _ADVERTISE or (message[0] == _SOLICIT and option in (b"", bytes([_NONCE]))):
        return message[26:32].hex(":") if option == bytes([_TARGET_MAC]) else "another host"
    return None


def _send_arp(sender: socket.socket, link: Link, operation: int, source: bytes, ip: bytes) -> None:
    mac = _mac(link)
    target = mac if operation == _REPLY else bytes(6)
    packet = _ARP_PACKET.pack(1, 0x0800, 6, 4, operation, mac, source, target, ip)
    sender.sendto(packet, (link.name, _ARP, 0, 0, _EVERYONE))


def _nd(kind: int, flags: int, target: IP, option: int, value: bytes) -> bytes:
    return struct.pack("!B3xB3x16sBB6s", kind, flags, target.packed, option, 1, value)


def _send_nd(sender: socket.socket, link: Link, source: bytes, group: bytes, body: bytes) -> None:
    covered = source + group + struct.pack("!II", len(body), socket.IPPROTO_ICMPV6) + body
    checksum = -int.from_bytes(covered, "big") % 0xFFFF  # the ones' complement sum, negated
    header = struct.pack("!IHBB", 6 << 28, len(body), socket.IPPROTO_ICMPV6, 255) + source + group
    packet = header + body[:2] + struct.pack("!H", checksum) + body[4:]
    sender.sendto(packet, (link.name, _IPV6, 0, 0, b"\x33\x33" + group[12:]))


def _mac(link: Link) -> bytes:
    return bytes.fromhex((link.mac or "").replace(":", ""))
