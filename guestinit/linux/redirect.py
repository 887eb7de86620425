"""An nftables table of our own that sends a server's NFS traffic to another address.

The table is its own record: each rule's comment says what it is for.
"""

import re
import threading
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Optional

from guestinit.errors import GuestinitError
from guestinit.linux import conntrack, nft, sockets, subscriptions
from guestinit.model import KERNEL_PORTS, PORTMAPPER_PORT, PROBE_PORTS, Move
from guestinit.runtime import child, programs

PROGRAMS = ("nft", "conntrack")

_TABLE = "guestinit"  # one for each family, since `inet` has NAT only from Linux 5.2
_COMMENT = re.compile(r'comment "([0-9a-f.:]+) to ([0-9a-f.:]+) ports ([0-9,]+)( unconfirmed)?"')
_TIMEOUT = 10


class Rule(NamedTuple):
    target: str
    ports: frozenset[int]
    unconfirmed: bool = False  # no I/O has been seen to get through it yet


def is_installed() -> bool:
    return all(map(programs.find, PROGRAMS))


def parse(listing: str) -> dict[str, Rule]:
    return {
        original: Rule(target, frozenset(map(int, filter(None, ports.split(",")))), bool(mark))
        for original, target, ports, mark in _COMMENT.findall(listing)
    }


def render(family: str, rules: Mapping[str, Rule]) -> str:
    """A script that replaces one family's table in a single transaction."""
    table = f"table {family} {_TABLE}"
    translate, masquerade, untranslated, strays = [], [], [], []
    for original, rule in sorted(rules.items()):
        if nft.family(original) != family:
            continue
        ports = ",".join(map(str, sorted(rule.ports)))
        record = f"{original} to {rule.target} ports {ports}{' unconfirmed' * rule.unconfirmed}"
        action = f'dnat to {rule.target} comment "{record}"'
        # The lock manager's port changes when its server restarts, so it is known by its source.
        theirs, ours = f"{{ {ports},{PORTMAPPER_PORT} }}", nft.span(KERNEL_PORTS)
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
    lines = [f"add {table}", f"delete {table}"]
    if translate:
        lines += [
            f"{table} {{",
            "chain output {",
            "type nat hook output priority -101;",
            f"tcp sport {nft.span(PROBE_PORTS)} return",  # our probes must reach what they name
            *translate,
            "}",
            "chain postrouting {",
            "type nat hook postrouting priority 99;",
            *masquerade,
            "}",
            # A connection that meets an earlier one's record would go on to the old address.
            "chain untranslated {",
            "type filter hook output priority 0;",
            "tcp flags & (syn | ack) != syn return",
            f"tcp sport {nft.span(PROBE_PORTS)} return",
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
            f"tcp dport {nft.span(PROBE_PORTS)} return",
            *strays,
            "}",
            "}",
        ]
    return "\n".join(lines) + "\n"


class Redirects:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rules: Optional[dict[str, Rule]] = None
        self._is_outdated = True
        self._prepared: set[str] = set()
        self.subscription: Optional[subscriptions.Subscription] = None

    def rules(self) -> dict[str, Rule]:
        """By original address. Read from the kernel only when the firewall has changed."""
        with self._lock:
            try:
                return self._read()
            except GuestinitError:
                if self._rules is None:
                    raise
                return self._rules  # good enough to look at, though not to write back

    def prepare(self, original: str, port: int) -> None:
        """Has the kernel load the modules that a move would wait for. It adds no rule."""
        if (family := nft.family(original)) not in self._prepared:
            self._prepared.add(family)
            script = render(family, {original: Rule(original, frozenset([port]))})
            child.run(["nft", "--check", script], _TIMEOUT, "nft --check")

    def point(
        self, moves: Mapping[str, Move], hurry: Callable[[set[sockets.Server]], None]
    ) -> None:
        """Redirects new connections from these original addresses, and ends the old ones. One that
        has just been made is left alone: calls are under way on it."""
        new = {
            original: Rule(move.address, frozenset(m.port for m in move.mounts), unconfirmed=True)
            for original, move in moves.items()
        }
        servers = {(original, port) for original, rule in new.items() for port in rule.ports}
        old = sockets.established(servers)
        with self._lock:
            before = self._read()
            # Before version 4.1 the kernel reconnects from the same port, and would be held back.
            for original in new.keys() - before.keys():
                if not all(mount.minor_version for mount in moves[original].mounts):
                    conntrack.forget(original, new[original].target, servers)
            self._write({**before, **new})
        hurry(servers)
        sockets.drop(old)
        # They were still in use a moment ago, so they may have been tracked again.
        for original, rule in new.items():
            conntrack.forget(original, rule.target, servers)
        hurry(servers)

    def confirm(self, originals: Collection[str]) -> None:
        """Notes that I/O has got through. A rule that points home has then done its job."""
        with self._lock:
            rules = dict(self._read())
            for original in rules.keys() & originals:
                if (rule := rules.pop(original)).target != original:
                    rules[original] = rule._replace(unconfirmed=False)
            self._write(rules)

    def keep_only(self, originals: Collection[str]) -> None:
        with self._lock:
            self._write({old: rule for old, rule in self._read().items() if old in originals})

    def _read(self) -> dict[str, Rule]:
        if self.subscription is None:
            try:
                self.subscription = subscriptions.firewall(_TABLE)
            except OSError:  # not root, or no netfilter
                return {}
        self._is_outdated |= self.subscription.has_news()
        if self._is_outdated or self._rules is None:
            tables = _list("tables").splitlines()
            ours = [family for family in nft.FAMILIES if f"table {family} {_TABLE}" in tables]
            self._rules = parse("\n".join(_list(f"table {family} {_TABLE}") for family in ours))
            self._is_outdated = False
        return self._rules

    def _write(self, rules: Mapping[str, Rule]) -> None:
        changed = {nft.family(old) for old, _ in rules.items() ^ (self._rules or {}).items()}
        if not changed:
            return
        nft.run("nft refused the redirect", "".join(render(family, rules) for family in changed))
        if self.subscription:
            self.subscription.has_news()
        self._rules = dict(rules)


def _list(what: str) -> str:
    return nft.run("the redirects are unknown, since `nft list` failed", f"list {what}")
