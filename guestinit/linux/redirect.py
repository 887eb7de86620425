"""An nftables table of our own that sends a server's NFS traffic to another address.

The firewall is the administrator's, and may be flushed or loaded from an old copy. So a file says
which redirects there should be, and each has a dead end beneath it. With no such file, as after an
upgrade, the rules' comments are believed.
"""

import re
import threading
from collections.abc import Callable, Collection, Mapping
from enum import Enum
from pathlib import Path
from typing import NamedTuple, Optional

from guestinit.errors import GuestinitError
from guestinit.linux import conntrack, deadend, nft, sockets, subscriptions
from guestinit.model import KERNEL_PORTS, PORTMAPPER_PORT, PROBE_PORTS, Move
from guestinit.runtime import child, programs
from guestinit.runtime.store import Store

PROGRAMS = ("nft", "conntrack")

_FILE = "redirects.json"
_TABLE = "guestinit"  # one for each family, since `inet` has NAT only from Linux 5.2
_COMMENT = re.compile(r'comment "([0-9a-f.:]+) to ([0-9a-f.:]+) ports ([0-9,]+)( unconfirmed)?"')
_TIMEOUT = 10


class State(Enum):
    UNCONFIRMED = "unconfirmed"  # no I/O has been seen to get through it yet
    WORKING = "working"
    DISTURBED = "disturbed"  # the firewall lost or changed it, and no I/O has got through since


class Rule(NamedTuple):
    target: str
    ports: frozenset[int]
    state: State = State.WORKING


class _Stored(NamedTuple):
    rules: dict[str, Rule]  # by original address


def is_installed() -> bool:
    return all(map(programs.find, PROGRAMS))


def parse(listing: str) -> dict[str, Rule]:
    return {
        original: Rule(
            target,
            frozenset(map(int, filter(None, ports.split(",")))),
            State.UNCONFIRMED if mark else State.WORKING,
        )
        for original, target, ports, mark in _COMMENT.findall(listing)
    }


def compare(recorded: Mapping[str, Rule], loaded: Mapping[str, Rule]) -> dict[str, Rule]:
    """The rules that there should be. One that only the firewall has must point home."""
    rules = {old: Rule(old, rule.ports) for old, rule in loaded.items()} | dict(recorded)
    for old, rule in rules.items():
        is_intact = old in recorded and _ways(loaded).get(old) == (rule.target, rule.ports)
        if rule.state is State.WORKING and not is_intact:
            rules[old] = rule._replace(state=State.DISTURBED)
    return rules


def _ways(rules: Mapping[str, Rule]) -> dict[str, tuple[str, frozenset[int]]]:
    return {old: (rule.target, rule.ports) for old, rule in rules.items()}


def _as_loaded(rule: Rule) -> Rule:
    """Its comment tells only whether it works."""
    return rule._replace(state=State.UNCONFIRMED) if rule.state is State.DISTURBED else rule


def render(family: str, rules: Mapping[str, Rule]) -> str:
    """A script that replaces one family's table in a single transaction."""
    table = f"table {family} {_TABLE}"
    marks, translate, masquerade, untranslated, strays = [], [], [], [], []
    for original, rule in sorted(rules.items()):
        if nft.family(original) != family:
            continue
        ports = ",".join(map(str, sorted(rule.ports)))
        doubt = "" if rule.state is State.WORKING else " unconfirmed"
        record = f"{original} to {rule.target} ports {ports}{doubt}"
        action = f'dnat to {rule.target} comment "{record}"'
        # The lock manager's port changes when its server restarts, so it is known by its source.
        theirs, ours = f"{{ {ports},{PORTMAPPER_PORT} }}", nft.span(KERNEL_PORTS)
        for traffic in (f"dport {theirs}", f"sport {ours}"):
            translate.append(f"{family} daddr {original} tcp {traffic} {action}")
            if rule.target != original:
                untranslated.append(f"{family} daddr {original} tcp {traffic} drop")
            if rule.target != original and rule.target in rules:
                mark = f"meta mark set meta mark | {deadend.TRANSLATED}"
                marks.append(f"{family} daddr {original} tcp {traffic} {mark}")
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
            # For a target that other mounts have left, and which is therefore a dead end too.
            "chain marks {",
            "type filter hook output priority -102;",
            *marks,
            "}",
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
    def __init__(self, root: Path, store: Store) -> None:
        self.subscription: Optional[subscriptions.Subscription] = None
        self._root = root
        self._store = store
        self._lock = threading.Lock()
        stored = store.read(_FILE, _Stored)
        self._recorded = stored.rules if stored else None
        self._loaded: Optional[dict[str, Rule]] = None  # in the firewall
        self._is_outdated = True
        self._prepared: set[str] = set()
        self._dead_ends = deadend.DeadEnds(root, self._vacated)

    def rules(self) -> dict[str, Rule]:
        """By original address. The firewall is read only when it has changed."""
        with self._lock:
            try:
                return self._read()
            except GuestinitError:
                if self._loaded is None:
                    raise
                return self._wanted(self._loaded)  # good enough to look at, not to write back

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
            original: Rule(move.address, frozenset(m.port for m in move.mounts), State.UNCONFIRMED)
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
            self._trust_own_write()
        if any(rule.target == original for original, rule in new.items()):
            self._dead_ends.keep()
        hurry(servers)
        sockets.drop(old)
        # They were still in use a moment ago, so they may have been tracked again.
        for original, rule in new.items():
            conntrack.forget(original, rule.target, servers)
        hurry(servers)

    def confirm(self, originals: Collection[str]) -> None:
        """Notes that I/O has got through. A rule that points home has then done its job."""
        self._dead_ends.keep()
        with self._lock:
            self._is_outdated = True
            rules = self._read()
            for original in rules.keys() & originals:
                if (rule := rules.pop(original)).target != original:
                    rules[original] = rule._replace(state=State.WORKING)
            self._write(rules)

    def keep_only(self, originals: Collection[str]) -> None:
        """Also puts back what the firewall or the routing table has lost."""
        with self._lock:
            self._write({old: rule for old, rule in self._read().items() if old in originals})
        self._dead_ends.keep()

    def _vacated(self) -> dict[str, frozenset[int]]:
        rules = self._recorded or {}
        return {old: rule.ports for old, rule in rules.items() if rule.target != old}

    def _wanted(self, loaded: Mapping[str, Rule]) -> dict[str, Rule]:
        return dict(loaded) if self._recorded is None else compare(self._recorded, loaded)

    def _read(self) -> dict[str, Rule]:
        if self.subscription is None:
            # Asking would load the module into a kernel that has never had a rule.
            if not (self._recorded or (self._root / "sys/module/nft_nat").exists()):
                return {}
            try:
                self.subscription = subscriptions.firewall(_TABLE)
            except OSError:  # not root, or no netfilter
                return {}
        self._is_outdated |= self.subscription.has_news()
        if self._is_outdated or self._loaded is None:
            tables = _list("tables").splitlines()
            ours = [family for family in nft.FAMILIES if f"table {family} {_TABLE}" in tables]
            self._loaded = parse("\n".join(_list(f"table {family} {_TABLE}") for family in ours))
            self._is_outdated = False
        return self._wanted(self._loaded)

    def _write(self, rules: dict[str, Rule]) -> None:
        """The file comes first, so that a kill in between leaves a move to be finished."""
        before, loading = self._recorded, {old: _as_loaded(rule) for old, rule in rules.items()}
        self._record(rules)
        changed = {nft.family(old) for old, _ in loading.items() ^ (self._loaded or {}).items()}
        try:
            if changed:
                nft.run("nft refused the redirect", "".join(render(f, rules) for f in changed))
        except GuestinitError:
            self._record(self._loaded or {} if before is None else before)
            raise
        self._loaded = loading

    def _record(self, rules: dict[str, Rule]) -> None:
        self._recorded = rules
        self._store.write(_FILE, _Stored(rules))

    def _trust_own_write(self) -> None:
        """To read it back would slow the move. `confirm` does, in case of a reload just then."""
        self.subscription = self.subscription or subscriptions.firewall(_TABLE)
        self.subscription.has_news()
        self._is_outdated = False


def _list(what: str) -> str:
    return nft.run("the redirects are unknown, since `nft list` failed", f"list {what}")
