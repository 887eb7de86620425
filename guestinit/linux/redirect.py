"""An nftables table of our own that sends a server's NFS traffic to another address.

The table is its own record: each rule's comment says what it is for.
"""

import re
import shutil
import threading
from collections.abc import Collection, Mapping
from typing import NamedTuple, Optional

from guestinit.errors import GuestinitError
from guestinit.linux import nft, sockets, subscriptions
from guestinit.model import KERNEL_PORTS, PORTMAPPER_PORT, PROBE_PORTS, Move
from guestinit.runtime import child

PROGRAMS = ("nft", "conntrack")

_TABLE = "guestinit"  # one for each family, since `inet` has NAT only from Linux 5.2
_COMMENT = re.compile(r'comment "([0-9a-f.:]+) to ([0-9a-f.:]+) ports ([0-9,]+)( unconfirmed)?"')
_TIMEOUT = 10


class Rule(NamedTuple):
    target: str
    ports: frozenset[int]
    unconfirmed: bool = False  # no I/O has been seen to get through it yet


def is_installed() -> bool:
    return all(shutil.which(program, path=child.search_path()) for program in PROGRAMS)


def parse(listing: str) -> dict[str, Rule]:
    return {
        original: Rule(target, frozenset(map(int, filter(None, ports.split(",")))), bool(mark))
        for original, target, ports, mark in _COMMENT.findall(listing)
    }


def render(family: str, rules: Mapping[str, Rule]) -> str:
    """A script that replaces one family's table in a single transaction."""
    table = f"table {family} {_TABLE}"
    translate, masquerade = [], []
    for original, rule in sorted(rules.items()):
        if nft.family(original) != family:
            continue
        ports = ",".join(map(str, sorted(rule.ports)))
        record = f"{original} to {rule.target} ports {ports}{' unconfirmed' * rule.unconfirmed}"
        action = f'dnat to {rule.target} comment "{record}"'
        # The lock manager's port changes when its server restarts, so it is known by its source.
        for traffic in (
            f"dport {{ {ports},{PORTMAPPER_PORT} }}",
            f"sport {nft.span(KERNEL_PORTS)}",
        ):
            translate.append(f"{family} daddr {original} tcp {traffic} {action}")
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
        """Has the kernel load the modules that a move would wait for. It changes nothing."""
        if (family := nft.family(original)) not in self._prepared:
            self._prepared.add(family)
            script = render(family, {original: Rule(original, frozenset([port]))})
            child.run(["nft", "--check", script], _TIMEOUT, "nft --check")

    def point(self, moves: Mapping[str, Move]) -> None:
        """Redirects new connections from these original addresses, and ends the old ones."""
        new = {
            original: Rule(move.address, frozenset(m.port for m in move.mounts), unconfirmed=True)
            for original, move in moves.items()
        }
        servers = {(original, port) for original, rule in new.items() for port in rule.ports}
        old = [each for each in sockets.nfs_connections(servers) if not each.is_connecting]
        with self._lock:
            before = self._read()
            self._write({**before, **new})

        def hurry() -> None:
            """A connection that has just been made is left alone: calls are under way on it."""
            sockets.drop(each for each in sockets.nfs_connections(servers) if each.is_connecting)

        hurry()
        sockets.drop(old)
        # The kernel may reconnect from the same port, and would meet the old translation.
        for original, port in servers | {(each.destination, each.port) for each in old}:
            earlier, target = before.get(original), new[original].target
            former = earlier.target if earlier and earlier.target != target else original
            flow = ["-f", "ipv6" if ":" in original else "ipv4", "-p", "tcp", "--dport", str(port)]
            if former != target:
                flow += ["--orig-dst", original, "--reply-src", former]
                child.run(["conntrack", "-D", *flow], _TIMEOUT)
        hurry()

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
