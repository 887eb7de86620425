"""The tables that send a server's NFS traffic to another address."""

import re
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import NamedTuple

from guestinit.linux.firewall import nft
from guestinit.model import PORTMAPPER_PORT
from guestinit.nfs.ports import kernel_ports, probe_ports

TABLE = "guestinit"  # one for each family, since `inet` has NAT only from Linux 5.2
_COMMENT = re.compile(r"([0-9a-f.:]+) to ([0-9a-f.:]+) ports ([0-9,]+)( unconfirmed)?")


class State(Enum):
    UNCONFIRMED = "unconfirmed"  # no I/O has been seen to get through it yet
    WORKING = "working"
    DISTURBED = "disturbed"  # the firewall lost or changed it, and no I/O has got through since


class Rule(NamedTuple):
    target: str
    ports: frozenset[int]
    state: State = State.WORKING


def parse(comments: Iterable[str]) -> dict[str, Rule]:
    return {
        original: Rule(
            target,
            frozenset(map(int, filter(None, ports.split(",")))),
            State.UNCONFIRMED if mark else State.WORKING,
        )
        for original, target, ports, mark in _COMMENT.findall("\n".join(comments))
    }


def compare(recorded: Mapping[str, Rule], loaded: Mapping[str, Rule]) -> dict[str, Rule]:
    """The rules that there should be. One that only the firewall has must point home."""
    rules = {old: Rule(old, rule.ports) for old, rule in loaded.items()} | dict(recorded)
    for old, rule in rules.items():
        is_intact = old in recorded and old in loaded and loaded[old][:2] == rule[:2]
        if rule.state is State.WORKING and not is_intact:
            rules[old] = rule._replace(state=State.DISTURBED)
    return rules


def translation(family: str, choices: Iterable[str], targets: Mapping[str, str]) -> list[str]:
    """Two chains. A connection is translated only once, and the target may be an address that the
    host translates itself, as a Kubernetes service's is. So the first chain only readdresses the
    opening packet, by `choices`, and the second translates it if none of the host's has."""
    return [
        "chain output {",
        "type nat hook output priority -101;",
        f"tcp sport {nft.span(probe_ports())} return",  # our probes must reach what they name
        *choices,
        "}",
        "chain readdressed {",
        "type nat hook output priority 1000;",
        *(
            f"ct original {family} daddr {original} {family} daddr {target} dnat to {target}"
            for original, target in sorted(targets.items())
            if target != original
        ),
        "}",
    ]


def render(family: str, rules: Mapping[str, Rule]) -> str:
    """One family's table. Each rule's comment says what it is for."""
    translate, masquerade, untranslated, strays = [], [], [], []
    for original, rule in sorted(rules.items()):
        ports = ",".join(map(str, sorted(rule.ports)))
        doubt = "" if rule.state is State.WORKING else " unconfirmed"
        record = f"{original} to {rule.target} ports {ports}{doubt}"
        action = f'{family} daddr set {rule.target} accept comment "{record}"'
        # The lock manager's port changes when its server restarts, so it is known by its source.
        theirs, ours = f"{{ {ports},{PORTMAPPER_PORT} }}", nft.span(kernel_ports())
        for traffic in (f"dport {theirs}", f"sport {ours}"):
            translate.append(f"{family} daddr {original} tcp {traffic} {action}")
            if rule.target != original:
                untranslated.append(f"{family} daddr {original} tcp {traffic} drop")
        for traffic in (f"sport {theirs}", f"dport {ours}"):
            strays.append(f"{family} saddr {original} tcp {traffic} reject with tcp reset")
        # The source address was chosen for the route to the old one.
        masquerade.append(
            f"ct status dnat ct original {family} daddr {original} "
            f"{family} daddr {rule.target} masquerade"
        )
    lines = [
        f"table {family} {TABLE} {{",
        *translation(family, translate, {old: rule.target for old, rule in rules.items()}),
        "chain postrouting {",
        "type nat hook postrouting priority 99;",
        *masquerade,
        "}",
        # A connection that meets an earlier one's record would go on to the old address.
        "chain untranslated {",
        "type filter hook output priority 0;",
        "tcp flags & (syn | ack) != syn return",
        f"tcp sport {nft.span(probe_ports())} return",
        "ct status dnat return",
        "ct state untracked return",  # it can never be translated
        *untranslated,
        "}",
        # The old address may have missed a connection's end, and go on sending. Tracked, that
        # would take the ports that the kernel needs to come back.
        "chain strays {",
        "type filter hook input priority 0;",
        "ct state != new return",
        "tcp flags & syn == syn return",
        f"tcp dport {nft.span(probe_ports())} return",
        *strays,
        "}",
        "}",
    ]
    return "\n".join(lines) + "\n"
