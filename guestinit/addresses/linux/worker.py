"""Carries out steps through pyroute2, in a process of its own so that the daemon stays small.

It builds pyroute2's messages itself: they are the same from 0.7 to 0.9, whereas the shorthand
methods differ, and drop what they do not know without a word.
"""

import contextlib
import errno
import ipaddress
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Optional

from pyroute2 import netlink
from pyroute2.netlink import rtnl
from pyroute2.netlink.exceptions import NetlinkError
from pyroute2.netlink.nlsocket import NetlinkSocket
from pyroute2.netlink.rtnl.fibmsg import fibmsg
from pyroute2.netlink.rtnl.ifaddrmsg import IFA_F_NODAD, IFA_F_NOPREFIXROUTE, ifaddrmsg
from pyroute2.netlink.rtnl.rtmsg import rtmsg

from guestinit.addresses.linux import marks, neighbours
from guestinit.addresses.model import Link
from guestinit.addresses.ways import FAMILIES

RULE_PRIORITY = 32000  # after the administrator's numbered rules, before the main table
_FLAGS = {
    "add": netlink.NLM_F_CREATE | netlink.NLM_F_EXCL,
    "replace": netlink.NLM_F_REPLACE,
    "del": 0,
}
_GONE = (errno.ENOENT, errno.ESRCH, errno.EADDRNOTAVAIL, errno.ENODEV)
_UNICAST = _TO_TABLE = 1
_ON_LINK = 4
_SCOPE_LINK = 253
_FOREVER = 0xFFFFFFFF


class _AddressMessage(ifaddrmsg):  # type: ignore[misc]
    nla_map = (*ifaddrmsg.nla_map[:9], ("IFA_RT_PRIORITY", "uint32"))  # pyroute2 0.7 lacks it


def main(scripts: Sequence[Sequence[dict[str, Any]]]) -> list[Optional[str]]:
    """Each script's failure, if it had one."""
    with NetlinkSocket(netlink.NETLINK_ROUTE) as kernel:
        return [_run(kernel, script) for script in scripts]


def perform(kernel: NetlinkSocket, do: str, **arguments: Any) -> None:
    if do == "announce":
        link = Link(arguments["name"], mac=arguments["mac"])
        neighbours.announce(link, ipaddress.ip_address(arguments["ip"]))
    elif do == "address":
        _address(kernel, **arguments)
    elif do == "route":
        _route(kernel, **arguments)
    else:
        _rule(kernel, **arguments)


def _run(kernel: NetlinkSocket, script: Sequence[dict[str, Any]]) -> Optional[str]:
    for step in script:
        try:
            perform(kernel, **step)
        except (NetlinkError, OSError) as error:
            code = error.code if isinstance(error, NetlinkError) else error.errno
            return f"cannot {_describe(step)}: {os.strerror(code or 0)}"
    return None


def _describe(step: dict[str, Any]) -> str:
    if step["do"] == "announce":
        return "announce it"
    verb = {"add": "add", "replace": "update", "del": "remove"}[step["how"]]
    through = f" through {step['gateway']}" if step.get("gateway") else ""
    return f"{verb} the {step['do']}{through}"


def _address(kernel: NetlinkSocket, how: str, text: str, mark: int, index: int, name: str) -> None:
    address = ipaddress.ip_interface(text)
    subnet = address.network
    fields = {"family": FAMILIES[address.version], "prefixlen": subnet.prefixlen, "index": index}
    attributes: dict[str, object] = {
        "IFA_LOCAL": str(address.ip),
        "IFA_ADDRESS": str(address.ip),
        "IFA_RT_PRIORITY": mark,
    }
    if address.version == 6:
        attributes["IFA_FLAGS"] = IFA_F_NODAD | IFA_F_NOPREFIXROUTE
        # Deprecated: it answers, but the guest's own connections do not start from it.
        attributes["IFA_CACHEINFO"] = {"ifa_preferred": 0, "ifa_valid": _FOREVER}
    elif subnet.num_addresses > 2:
        attributes["IFA_BROADCAST"] = str(subnet.broadcast_address)
    kind = rtnl.RTM_DELADDR if how == "del" else rtnl.RTM_NEWADDR
    with _promoting(name) if (how, address.version) == ("del", 4) else contextlib.nullcontext():
        _request(kernel, _AddressMessage(), kind, how, fields, attributes)


@contextlib.contextmanager
def _promoting(name: str) -> Iterator[None]:
    """Without this setting, the first IPv4 address of a subnet takes the others with it."""
    setting = Path("/proc/sys/net/ipv4/conf", name, "promote_secondaries")
    if setting.read_text().strip() != "0":
        yield
        return
    setting.write_text("1")
    try:
        yield
    finally:
        setting.write_text("0")


def _route(
    kernel: NetlinkSocket,
    how: str,
    destination: str,
    index: int,
    gateway: Optional[str],
    source: Optional[str],
    table: int,
    metric: int,
) -> None:
    subnet = ipaddress.ip_network(destination)
    fields = {
        "family": FAMILIES[subnet.version],
        "dst_len": subnet.prefixlen,
        "proto": marks.PROTOCOL,
        "type": _UNICAST,
        "scope": 0 if gateway else _SCOPE_LINK,
        "flags": _ON_LINK if gateway else 0,  # a /32 has no subnet for its gateway to be in
    }
    attributes = {
        "RTA_DST": str(subnet.network_address) if subnet.prefixlen else None,
        "RTA_OIF": index,
        "RTA_GATEWAY": gateway,
        "RTA_PREFSRC": source if how == "add" else None,
        "RTA_TABLE": table,
        "RTA_PRIORITY": metric,
    }
    kind = rtnl.RTM_DELROUTE if how == "del" else rtnl.RTM_NEWROUTE
    _request(kernel, rtmsg(), kind, how, fields, attributes)


def _rule(
    kernel: NetlinkSocket, how: str, source: str, destination: Optional[str], table: int
) -> None:
    ip = ipaddress.ip_address(source)
    fields = {
        "family": FAMILIES[ip.version],
        "src_len": ip.max_prefixlen,
        "dst_len": ip.max_prefixlen if destination else 0,
        "action": _TO_TABLE,
    }
    attributes = {
        "FRA_SRC": source,
        "FRA_DST": destination,
        "FRA_TABLE": table,
        "FRA_PRIORITY": RULE_PRIORITY - bool(destination),
        "FRA_PROTOCOL": marks.PROTOCOL,
    }
    kind = rtnl.RTM_DELRULE if how == "del" else rtnl.RTM_NEWRULE
    _request(kernel, fibmsg(), kind, how, fields, attributes)


def _request(
    kernel: NetlinkSocket,
    message: Any,
    kind: int,
    how: str,
    fields: dict[str, Any],
    attributes: dict[str, Any],
) -> None:
    message.update(fields)
    message["attrs"] = [[name, value] for name, value in attributes.items() if value is not None]
    flags = netlink.NLM_F_REQUEST | netlink.NLM_F_ACK | _FLAGS[how]
    try:
        list(kernel.nlm_request(message, msg_type=kind, msg_flags=flags))
    except NetlinkError as error:
        if how != "del" or error.code not in _GONE:
            raise
