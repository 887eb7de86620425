"""Asks a link whether an address is taken, and tells it when we have taken one.

This is RFC 5227 for IPv4 and RFC 4862 for IPv6, at a quicker pace. The kernel does nothing of the
kind for IPv4, and for IPv6 only once the address is added and only where `accept_dad` is set.
"""

import contextlib
import ipaddress
import selectors
import socket
import struct
import time
from collections.abc import Sequence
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
_ALL_NODES = ipaddress.IPv6Address("ff02::1").packed
_SOLICITED = ipaddress.IPv6Address("ff02::1:ff00:0").packed[:13]


def find_holders(claims: Sequence[tuple[Link, IP]]) -> dict[IP, str]:
    """Probes for all at once, and describes whoever has or wants one of the addresses."""
    claims = [(link, ip) for link, ip in claims if link.mac]
    holders: dict[IP, str] = {}
    if not claims:
        return holders
    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(selectors.PollSelector())
        sender = stack.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM))
        for link, version in {(link, ip.version) for link, ip in claims}:
            ips = {ip for on, ip in claims if (on, ip.version) == (link, version)}
            listener = _listen_arp(stack, link) if version == 4 else _listen_nd(stack, link, ips)
            selector.register(listener, selectors.EVENT_READ, (listener, link, version, ips))
        for _ in range(PROBES):
            for link, ip in claims:
                if ip not in holders:
                    _probe(sender, link, ip)
            end = time.monotonic() + PROBE_GAP
            while (left := end - time.monotonic()) > 0 and len(holders) < len(claims):
                for key, _ in selector.select(left):
                    listener, link, version, ips = key.data
                    read = _read_arp if version == 4 else _read_nd
                    claim = read(listener.recv(256), _mac(link))
                    if claim and claim[0] in ips:
                        holders.setdefault(*claim)
    return holders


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


def _listen_arp(stack: contextlib.ExitStack, link: Link) -> socket.socket:
    listener = stack.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM))
    listener.bind((link.name, _ARP))
    return listener


def _listen_nd(stack: contextlib.ExitStack, link: Link, ips: set[IP]) -> socket.socket:
    listener = socket.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6)
    stack.enter_context(listener)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, link.name.encode())
    for group in {_SOLICITED + ip.packed[13:] for ip in ips}:
        membership = group + struct.pack("=I", link.ifindex)
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, membership)
    return listener


def _read_arp(packet: bytes, own: bytes) -> Optional[tuple[IP, str]]:
    if len(packet) < _ARP_PACKET.size:
        return None
    mac, source, _, target = _ARP_PACKET.unpack_from(packet)[5:]
    claimed = source if any(source) else target  # a probe has no source
    return None if mac == own else (ipaddress.IPv4Address(claimed), mac.hex(":"))


def _read_nd(message: bytes, own: bytes) -> Optional[tuple[IP, str]]:
    if len(message) < 24 or message[26:32] == own:
        return None
    option = message[24:25]
    # A solicitation that gives the sender's MAC only looks for the address; it is no probe.
    if message[0] == _ADVERTISE or (message[0] == _SOLICIT and option in (b"", bytes([_NONCE]))):
        who = message[26:32].hex(":") if option == bytes([_TARGET_MAC]) else "another host"
        return ipaddress.IPv6Address(message[8:24]), who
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
