"""Reads and changes the network through pyroute2, in a process that lives only for that."""

import contextlib
import errno
import os
from collections.abc import Iterator, Mapping, Sequence
from ipaddress import ip_address, ip_interface, ip_network
from pathlib import Path
from socket import AF_INET, AF_INET6
from typing import Any, Optional

from pyroute2 import IPRoute, NetlinkError
from pyroute2.netlink.rtnl.ifaddrmsg import (
    IFA_F_DEPRECATED,
    IFA_F_NODAD,
    IFA_F_NOPREFIXROUTE,
    ifaddrmsg,
)

from guestinit.addresses.linux import neighbours, steps
from guestinit.addresses.model import IP, Assigned, Link, Network, Route, Rule

RULE_PRIORITY = 32000  # after the administrator's numbered rules, before the main table
_GONE = (errno.ENOENT, errno.ESRCH, errno.EADDRNOTAVAIL, errno.ENODEV)
_UP_AND_RUNNING, _LOOPBACK, _ETHERNET = 0x41, 0x8, 1
_UNICAST, _ON_LINK, _SCOPE_LINK, _LOCAL_TABLE, _CLONED = 1, 4, 253, 255, 0x200
_DEPRECATED = {"preferred": 0, "cacheinfo": {"preferred": 0}}  # as 0.9 and as 0.7 spell it
_FAMILIES = {4: AF_INET, 6: AF_INET6}
_NOWHERE = {AF_INET: "0.0.0.0", AF_INET6: "::"}

ifaddrmsg.nla_map = (*ifaddrmsg.nla_map[:9], ("IFA_RT_PRIORITY", "uint32"))  # 0.7 lacks it


def observe(_: None) -> Network:
    with IPRoute() as kernel:
        links = {link.ifindex: link for link in map(_link, kernel.get_links())}
        routes = [each for family in _NOWHERE for each in kernel.route("dump", family=family)]
        rules = []
        with contextlib.suppress(NetlinkError):  # a kernel with no policy routing
            rules = [each for family in _NOWHERE for each in kernel.get_rules(family=family)]
        addresses = tuple(_addresses(kernel.get_addr(), links))
    return Network((*links.values(),), addresses, (*_routes(routes, links),), (*_rules(rules),))


def main(scripts: Sequence[Sequence[steps.Step]]) -> list[Optional[str]]:
    """Each script's failure, if it had one."""
    with IPRoute() as kernel:
        return [next(filter(None, (_try(kernel, step) for step in each)), None) for each in scripts]


def _link(message: Any) -> Link:
    role = message.get_nested("IFLA_LINKINFO", "IFLA_INFO_SLAVE_KIND")
    return Link(
        message.get_attr("IFLA_IFNAME"),
        message["index"],
        message.get_attr("IFLA_ADDRESS") if message["ifi_type"] == _ETHERNET else None,
        up=message["flags"] & _UP_AND_RUNNING == _UP_AND_RUNNING,
        enslaved=bool(message.get_attr("IFLA_MASTER")) and role != "vrf",
        loopback=bool(message["flags"] & _LOOPBACK),
    )


def _addresses(messages: Any, links: Mapping[int, Link]) -> Iterator[Assigned]:
    for each in (m for m in messages if m["family"] in _NOWHERE and m["index"] in links):
        ip = _ip(each, "IFA_LOCAL") or _ip(each, "IFA_ADDRESS")
        # Whoever replaces an address of ours takes it over. That resets an IPv4 address's
        # metric, but only an IPv6 address's lifetimes.
        kept = each["family"] == AF_INET or each["flags"] & IFA_F_DEPRECATED
        metric = each.get_attr("IFA_RT_PRIORITY") or 0
        held = Assigned(ip_interface(f"{ip}/{each['prefixlen']}"), links[each["index"]])
        yield steps.as_marked(held, metric) if kept and steps.is_mark(metric) else held


def _routes(messages: Any, links: Mapping[int, Link]) -> Iterator[Route]:
    for each in messages:
        table, metric = each.get_attr("RTA_TABLE"), each.get_attr("RTA_PRIORITY") or 0
        hop, *_ = each.get_attr("RTA_MULTIPATH") or [each]
        index = each.get_attr("RTA_OIF") if hop is each else hop["oif"]
        start = each.get_attr("RTA_DST") or _NOWHERE[each["family"]]
        if table != _LOCAL_TABLE and not each["flags"] & _CLONED:
            yield Route(
                ip_network(f"{start}/{each['dst_len']}", strict=False),
                links.get(index) if each["type"] == _UNICAST else None,
                _ip(hop, "RTA_GATEWAY"),
                _ip(each, "RTA_PREFSRC"),
                table,
                metric,
                ours=each["proto"] == steps.PROTOCOL and steps.is_mark(metric),
            )


def _rules(messages: Any) -> Iterator[Rule]:
    for each in (each for each in messages if each.get_attr("FRA_PROTOCOL") == steps.PROTOCOL):
        if (source := _ip(each, "FRA_SRC")) and steps.is_mark(table := each.get_attr("FRA_TABLE")):
            yield Rule(source, table, _ip(each, "FRA_DST"))


def _ip(message: Any, attribute: str) -> Optional[IP]:
    return ip_address(text) if (text := message.get_attr(attribute)) else None


def _try(kernel: IPRoute, step: steps.Step) -> Optional[str]:
    how, thing = step
    try:
        if isinstance(thing, Route):
            _route(kernel, how, thing)
        elif isinstance(thing, Rule):
            _rule(kernel, how, thing)
        elif how == "announce":
            neighbours.announce(thing.link, thing.ip)
        else:
            _address(kernel, how, thing)
    except (NetlinkError, OSError) as error:
        code = error.code if isinstance(error, NetlinkError) else error.errno
        if how != "del" or code not in _GONE:
            return f"cannot {step}: {os.strerror(code or 0)}"
    return None


def _address(kernel: IPRoute, how: str, held: Assigned) -> None:
    subnet, link = held.address.network, held.link
    fields: dict[str, object] = {"address": str(held.address), "rt_priority": steps.mark(held)}
    if subnet.version == 6:
        # Deprecated: it answers, but the guest's own connections do not start from it.
        fields |= {"flags": IFA_F_NODAD | IFA_F_NOPREFIXROUTE, **_DEPRECATED}
    elif subnet.num_addresses > 2:
        fields["broadcast"] = str(subnet.broadcast_address)
    with contextlib.ExitStack() as undo:
        # Without this setting, the first IPv4 address of a subnet takes the others with it.
        promote = Path("/proc/sys/net/ipv4/conf", link.name, "promote_secondaries")
        if (how, subnet.version) == ("del", 4) and promote.read_text().strip() == "0":
            promote.write_text("1")
            undo.callback(promote.write_text, "0")
        kernel.addr(how, index=link.ifindex, family=_FAMILIES[subnet.version], **fields)


def _route(kernel: IPRoute, how: str, route: Route) -> None:
    fields: dict[str, object] = {"scope": _SCOPE_LINK}
    if route.gateway:  # on the link, since a /32 has no subnet for its gateway to be in
        fields = {"gateway": str(route.gateway), "flags": _ON_LINK}
    if route.destination.prefixlen:
        fields["dst"] = str(route.destination)
    if route.source and how == "add":
        fields["prefsrc"] = str(route.source)
    fields |= {"family": _FAMILIES[route.destination.version], "proto": steps.PROTOCOL}
    index = route.link.ifindex if route.link else 0
    kernel.route(how, oif=index, table=route.table, priority=route.metric, **fields)


def _rule(kernel: IPRoute, how: str, rule: Rule) -> None:
    source, length = rule.source, rule.source.max_prefixlen
    fields = {"family": _FAMILIES[source.version], "src": str(source), "src_len": length}
    if rule.destination:
        fields |= {"dst": str(rule.destination), "dst_len": length}
    priority = RULE_PRIORITY - bool(rule.destination)
    kernel.rule(how, table=rule.table, priority=priority, protocol=steps.PROTOCOL, **fields)
