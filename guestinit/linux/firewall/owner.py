"""Makes the firewall hold what is wanted, in one transaction, and puts back what it loses.

The firewall is the administrator's, and may be flushed or loaded from an old copy. So a file says
which redirects there should be, and each has a dead end beneath it. With no such file, as after an
upgrade, the rules' own comments are believed.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Optional

from guestinit.errors import GuestinitError
from guestinit.linux import subscriptions
from guestinit.linux.firewall import deadends, fences, forwards, holds, nft, redirects
from guestinit.linux.firewall.holds import Hold
from guestinit.linux.firewall.redirects import Rule, State
from guestinit.model import KERNEL_PORTS, NFS_PORT, Fence, listed
from guestinit.nfs.ports import kernel_ports
from guestinit.runtime import programs
from guestinit.runtime.store import Store

log = logging.getLogger(__name__)

_FILE = "redirects.json"
_PREFIX = "guestinit"  # of every table's name
_PASSES = f"inet {_PREFIX}_passes"
_LONG_CLOSED = 5  # seconds, by when the quick move that a dead end would slow has been made


class Wanted(NamedTuple):
    redirects: Mapping[str, Rule] = {}  # by original address
    fences: Optional[frozenset[Fence]] = None  # None leaves an earlier process's to lapse
    holds: Mapping[str, Hold] = {}  # by purpose
    long_closed: frozenset[str] = frozenset()  # fenced addresses
    # Addresses that keep their redirects with nothing mounted, each with its server's ports.
    forwards: Mapping[str, frozenset[int]] = {}
    shut: frozenset[str] = frozenset()  # those of them that have nowhere to go yet

    def is_moving(self) -> bool:
        states = {rule.state for rule in self.redirects.values()}
        return bool(self.holds) or State.UNCONFIRMED in states

    def dead_ends(self) -> deadends.Ends:
        """The addresses that mounts have left, and those that a stranger has or may soon take."""
        vacated = {old: rule.ports for old, rule in self.redirects.items() if rule.target != old}
        return {**self._taken(), **dict.fromkeys(self.shut, (NFS_PORT,)), **vacated}

    def tables(self) -> dict[str, str]:
        """All but the fences', which is changed in place because the kernel adds to it."""
        found = {}
        for ip in nft.FAMILIES:
            if rules := {at: rule for at, rule in self.redirects.items() if nft.family(at) == ip}:
                found[f"{ip} {redirects.TABLE}"] = redirects.render(ip, rules)
            if targets := {at: rule.target for at, rule in rules.items() if at in self.forwards}:
                found[f"{ip} {forwards.TABLE}"] = forwards.render(ip, targets, self.forwards)
        for purpose, hold in self.holds.items():
            table = f"inet {_PREFIX}_{purpose}"
            found[table] = holds.render(table, hold)
        # While the tables stand, a fence does its own work, and a redirect may lead anywhere.
        ends = self.dead_ends()
        passes = {at: ports for at, ports in self._taken().items() if at not in self.redirects}
        passes |= {old: rule.ports for old, rule in self.redirects.items() if rule.target in ends}
        if passes:
            found[_PASSES] = deadends.render_passes(_PASSES, passes)
        return found

    def _taken(self) -> dict[str, Collection[int]]:
        closed = (fence for fence in self.fences or () if fence.is_closed)
        taken = [f for f in closed if f.has_stranger or f.address in self.long_closed]
        return {f.address: {g.port for g in taken if g.address == f.address} for f in taken}


class _Stored(NamedTuple):
    redirects: dict[str, Rule]
    source_ports: str = nft.span(KERNEL_PORTS)  # that the tables take for the kernel's
    forwards: Mapping[str, frozenset[int]] = {}
    shut: frozenset[str] = frozenset()


class Firewall:
    """Any thread may call."""

    def __init__(self, root: Path, store: Store) -> None:
        self.is_installed = bool(programs.find("nft"))
        self._root = root
        self._store = store
        self._lock, self._routing = threading.Lock(), threading.Lock()
        stored = store.read(_FILE, _Stored)
        kept = stored or _Stored({})
        self._wanted = Wanted(kept.redirects, forwards=kept.forwards, shut=kept.shut)
        self._believes_comments = stored is None
        self._source_ports = kept.source_ports
        self._changes: Optional[subscriptions.Subscription] = None
        self._is_outdated = True
        self._written: dict[str, Optional[str]] = {}  # our tables; None if not as we wrote them
        self._handles: dict[str, int] = {}  # a table that was loaded again has a new one
        self._fences_due = math.inf
        self._closed_at: dict[str, float] = {}
        self._routed: Optional[set[str]] = None  # the families that have dead ends, once known
        self._is_misrouted = False  # the dead ends are not as they were last wanted
        self._warning = ""
        if stored:  # nftables was used in this boot, even if it is no module
            self._listen()

    def wakeup(self) -> Optional[int]:
        """While a mount rests on our tables, a descriptor that is readable once they change."""
        is_closed = any(fence.is_closed for fence in self._wanted.fences or ())
        is_needed = is_closed or self._wanted.redirects
        return self._changes.fileno() if self._changes and is_needed else None

    def redirects(self) -> Mapping[str, Rule]:
        with self._lock:
            try:
                self._read()
            except GuestinitError:
                if self._believes_comments and self._has_module("nft_nat"):
                    raise
            return self._wanted.redirects

    def forwards(self) -> dict[str, str]:
        """Where new mounts of each forwarded address go, or "" if they wait. It reads nothing."""
        wanted = self._wanted
        ways = {at: rule.target for at, rule in wanted.redirects.items()}
        return {at: ways.get(at, "" if at in wanted.shut else at) for at in wanted.forwards}

    def apply(self, change: Callable[[Wanted], Wanted], proven: Collection[str] = ()) -> None:
        """`proven` addresses have just shown themselves to be the right servers."""
        with self._lock:
            self._read()
            earlier_ports, self._source_ports = self._source_ports, nft.span(kernel_ports())
            if self._source_ports != earlier_ports:
                self._written = dict.fromkeys(self._written)
                self._fences_due, self._is_misrouted = 0, True
            before, wanted = self._wanted, change(self._wanted)
            tables, fencing = wanted.tables(), self._fencing(before, wanted, proven)
            stale = self._stale(tables, keeps_fences=wanted.fences != frozenset())
            script = "".join(nft.deletion(name) + tables.get(name, "") for name in stale) + fencing
            self._want(wanted)  # first, so that a kill in between leaves a move to be finished
            if not script:
                return
            try:
                self._listen()
                nft.run("nft refused the change", script)
            except GuestinitError:
                self._source_ports = earlier_ports
                self._want(before)
                raise
            for name in stale:
                self._handles.pop(name, None)
                self._written.pop(name, None)
            self._written |= tables
            if fencing:
                self._written[fences.TABLE] = None
                self._fences_due = time.monotonic() + fences.renewed_after(wanted.fences or ())
            # To read this back would lengthen a pause. The move's last change is read back instead.
            if self._changes and wanted.is_moving():
                self._changes.has_news()

    def route(self) -> None:
        """Brings the dead ends in line. A mount that can have none is still better off moved."""
        with self._routing:
            ends, lacking = self._wanted.dead_ends(), set[str]()
            if self._routed is None:  # an earlier process may have left some
                self._routed = deadends.families_in_use(self._root)
            self._routed |= {*map(nft.family, ends)}
            try:
                self._is_misrouted = False
                for family in sorted(self._routed):
                    ours = {at: ports for at, ports in ends.items() if nft.family(at) == family}
                    lacking |= deadends.keep(self._root, family, ours)
                self._routed = {*map(nft.family, ends)}
                warning = f"no Ethernet leads to {listed(sorted(lacking))}" if lacking else ""
            except GuestinitError as error:
                self._is_misrouted, warning = True, str(error)
            if warning and warning != self._warning:
                log.warning("a firewall reload could send a mount to a stranger: %s", warning)
            self._warning = warning

    def fence(self, wanted: Collection[Fence], proven: Collection[str]) -> None:
        now = time.monotonic()
        closed = (fence.address for fence in wanted if fence.is_closed)
        self._closed_at = {address: self._closed_at.get(address, now) for address in closed}
        long = frozenset(at for at, then in self._closed_at.items() if now > then + _LONG_CLOSED)
        self.settle(lambda rest: rest._replace(fences=frozenset(wanted), long_closed=long), proven)

    def settle(self, change: Callable[[Wanted], Wanted], proven: Collection[str] = ()) -> None:
        """Applies it, and the dead ends that follow from it."""
        ends = self._wanted.dead_ends()
        self.apply(change, proven)
        if self._is_misrouted or self._wanted.dead_ends() != ends:
            self.route()
        self.redirects()  # read back now, and not in the middle of a move

    @contextmanager
    def holding(self, purpose: str, hold: Hold) -> Iterator[None]:
        def without(rest: Wanted) -> Wanted:
            return rest._replace(holds={p: h for p, h in rest.holds.items() if p != purpose})

        if not self.is_installed:
            raise GuestinitError("no calls can be held back without nftables")
        self.apply(lambda rest: rest._replace(holds={**rest.holds, purpose: hold}))
        try:
            yield
        finally:
            with self._lock:  # even if nft fails now, and the hold has to lapse
                self._wanted = without(self._wanted)
            with suppress(GuestinitError):
                self.apply(without)

    def let_go(self) -> None:
        """Ends what must not outlive this process. Redirects and forwards stay; fences lapse."""
        if self._wanted.holds or self._wanted.dead_ends():
            self.apply(lambda rest: Wanted(rest.redirects, forwards=rest.forwards, shut=rest.shut))
            self.route()

    def _read(self) -> None:
        """Only when our tables have changed."""
        # Asking would load the module into a kernel that has never had a rule.
        if self._has_module("nf_tables"):
            self._listen()
        if self._changes is None:
            self._believes_comments = False
            return
        self._is_outdated |= self._changes.has_news()
        if not self._is_outdated:
            return
        tables = (each for each in nft.listing("tables", "table") if _is_ours(each["name"]))
        handles = {f"{each['family']} {each['name']}": each["handle"] for each in tables}
        ours = (table for table in handles if table.endswith(f" {redirects.TABLE}"))
        rules = (rule for table in ours for rule in nft.listing(f"table {table}", "rule"))
        loaded = redirects.parse(rule.get("comment", "") for rule in rules)
        intact = {table for table, at in handles.items() if self._handles.get(table, at) == at}
        self._written = {t: self._written.get(t) if t in intact else None for t in handles}
        if self._wanted.fences and fences.TABLE not in intact:
            self._fences_due = 0
        wanted = loaded if self._believes_comments else self._wanted.redirects
        self._wanted = self._wanted._replace(redirects=redirects.compare(wanted, loaded))
        # So that a new process rewrites no redirect that is right already.
        for table, text in Wanted(loaded).tables().items():
            if table in handles:
                self._written[table] = text
        self._handles, self._is_outdated, self._believes_comments = handles, False, False

    def _has_module(self, name: str) -> bool:
        return (self._root / "sys/module" / name).exists()

    def _listen(self) -> None:
        if self.is_installed and self._changes is None:
            with suppress(OSError):  # not root, or no netfilter
                self._changes = subscriptions.firewall(_PREFIX)

    def _stale(self, tables: Mapping[str, str], keeps_fences: bool) -> list[str]:
        """The tables that are missing, are not as they should be, or should not be there."""
        changed = {name for name, text in tables.items() if text != self._written.get(name)}
        unwanted = self._written.keys() - tables.keys()
        return sorted(changed | (unwanted - {fences.TABLE} if keeps_fences else unwanted))

    def _fencing(self, before: Wanted, wanted: Wanted, proven: Collection[str]) -> str:
        if not wanted.fences:
            return ""
        if wanted.fences == before.fences and not proven and time.monotonic() < self._fences_due:
            return ""
        dropped = {f.address for f in before.fences or ()} - {f.address for f in wanted.fences}
        return fences.render(wanted.fences, dropped, proven)

    def _want(self, wanted: Wanted) -> None:
        self._wanted, self._believes_comments = wanted, False
        kept = _Stored(dict(wanted.redirects), self._source_ports, wanted.forwards, wanted.shut)
        self._store.write(_FILE, kept)


def _is_ours(table: str) -> bool:
    return table.partition("_")[0] == _PREFIX
