"""Reads links, addresses, routes and rules.

Every pass and every `status` reads them, so this uses a bare socket: pyroute2 is large and slow
to load, and its version 0.7 cannot show an address's metric.
"""

import errno
import ipaddress
import os
import socket
import struct
from collections.abc import Iterator, Mapping
from typing import Optional

from guestinit.addresses.linux import marks
from guestinit.addresses.model import IP, Assigned, Link, Network, Route, Rule
from guestinit.errors import GuestinitError
from guestinit.linux import netlink

_GET_LINKS, _GET_ADDRESSES, _GET_ROUTES, _GET_RULES = 18, 22, 26, 34
_INTERRUPTED = 0x10
_LINK = struct.Struct("=BxHiII")
_ADDRESS = struct.Struct("=BBBBI")
_ROUTE = struct.Struct("=BBBBBBBBI")  # a rule has the same shape

_IFLA_ADDRESS, _IFLA_IFNAME, _IFLA_MASTER, _IFLA_LINKINFO, _IFLA_INFO_SLAVE_KIND = 1, 3, 10, 18, 4
_IFA_ADDRESS, _IFA_LOCAL, _IFA_RT_PRIORITY = 1, 2, 9
_DST, _SRC, _OIF, _GATEWAY, _PRIORITY, _PREFSRC, _MULTIPATH, _TABLE = 1, 2, 4, 5, 6, 7, 9, 15
_FRA_PROTOCOL = 21
_UP_AND_RUNNING, _LOOPBACK = 0x41, 0x8
_ETHERNET = 1
_DEPRECATED = 0x20
_UNICAST, _LOCAL_TABLE, _CLONED = 1, 255, 0x200
_NOWHERE: dict[int, IP] = {
    socket.AF_INET: ipaddress.IPv4Address(0),
    socket.AF_INET6: ipaddress.IPv6Address(0),
}

_Message = tuple[tuple[int, ...], dict[int, bytes]]  # fixed fields, and attributes


def observe() -> Network:
    links = tuple(_link(*message) for message in _dump(_GET_LINKS, _LINK))
    names = {link.ifindex: link.name for link in links}
    return Network(
        links,
        tuple(_addresses(_dump(_GET_ADDRESSES, _ADDRESS), names)),
        tuple(_routes(_dump(_GET_ROUTES, _ROUTE), names)),
        tuple(_rules(_dump(_GET_RULES, _ROUTE))),
    )


def _link(fields: tuple[int, ...], attributes: dict[int, bytes]) -> Link:
    _, hardware, index, flags, _ = fields
    role = _attributes(attributes.get(_IFLA_LINKINFO, b"")).get(_IFLA_INFO_SLAVE_KIND)
    return Link(
        os.fsdecode(attributes[_IFLA_IFNAME].rstrip(b"\0")),
        index,
        attributes[_IFLA_ADDRESS].hex(":") if hardware == _ETHERNET else None,
        up=flags & _UP_AND_RUNNING == _UP_AND_RUNNING,
        enslaved=_IFLA_MASTER in attributes and role != b"vrf\0",
        loopback=bool(flags & _LOOPBACK),
    )


def _addresses(messages: list[_Message], names: Mapping[int, str]) -> Iterator[Assigned]:
    for (family, length, flags, _, index), attributes in messages:
        if family in _NOWHERE and index in names:
            ip = _ip(attributes, _IFA_LOCAL) or _ip(attributes, _IFA_ADDRESS)
            # Whoever replaces an address of ours takes it over. That resets an IPv4 address's
            # metric, but only an IPv6 address's lifetimes.
            kept = family == socket.AF_INET or flags & _DEPRECATED
            mark = marks.decode(_number(attributes, _IFA_RT_PRIORITY)) if kept else None
            yield Assigned(ipaddress.ip_interface(f"{ip}/{length}"), names[index], mark)


def _routes(messages: list[_Message], names: Mapping[int, str]) -> Iterator[Route]:
    for (family, length, _, _, _, protocol, _, kind, flags), attributes in messages:
        table, metric = _number(attributes, _TABLE), _number(attributes, _PRIORITY)
        if family not in _NOWHERE or table == _LOCAL_TABLE or flags & _CLONED:
            continue
        index, hop = _number(attributes, _OIF), attributes
        if _MULTIPATH in attributes:
            size, index = struct.unpack_from("=Hxxi", attributes[_MULTIPATH])
            hop = _attributes(attributes[_MULTIPATH][8:size])
        yield Route(
            ipaddress.ip_network(f"{_ip(attributes, _DST) or _NOWHERE[family]}/{length}", False),
            names.get(index) if kind == _UNICAST else None,
            _ip(hop, _GATEWAY),
            _ip(attributes, _PREFSRC),
            table,
            metric,
            ours=protocol == marks.PROTOCOL and marks.decode(metric) is not None,
        )


def _rules(messages: list[_Message]) -> Iterator[Rule]:
    for fields, attributes in messages:
        table = _number(attributes, _TABLE)
        if fields[0] in _NOWHERE and attributes.get(_FRA_PROTOCOL) == bytes([marks.PROTOCOL]):
            source = _ip(attributes, _SRC)
            if source and marks.decode(table):
                yield Rule(source, table, _ip(attributes, _DST))


def _ip(attributes: Mapping[int, bytes], key: int) -> Optional[IP]:
    return ipaddress.ip_address(attributes[key]) if key in attributes else None


def _number(attributes: Mapping[int, bytes], key: int) -> int:
    return int(struct.unpack("=I", attributes.get(key, bytes(4)))[0])


def _attributes(data: bytes) -> dict[int, bytes]:
    found, offset = {}, 0
    while offset + 4 <= len(data):
        length, key = struct.unpack_from("=HH", data, offset)
        found[key & 0x3FFF] = data[offset + 4 : offset + length]
        offset += max(4, length + -length % 4)
    return found


def _dump(kind: int, shape: struct.Struct) -> list[_Message]:
    for _ in range(10):
        try:
            replies = list(
                netlink.exchange(socket.NETLINK_ROUTE, kind, netlink.DUMP, bytes(shape.size))
            )
        except OSError as error:
            if (kind, error.errno) == (_GET_RULES, errno.EOPNOTSUPP):  # no policy routing
                return []
            raise
        # A list that changed while it was being read may have gaps.
        if not any(flags & _INTERRUPTED for flags, _ in replies):
            return [
                (shape.unpack_from(body), _attributes(body[shape.size :]))
                for _, body in replies[:-1]
            ]
    raise GuestinitError("the network configuration is changing too fast to be read")
