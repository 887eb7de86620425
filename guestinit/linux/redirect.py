"""Moves mounts by having the firewall translate the address that the kernel believes in."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Optional

from guestinit.errors import GuestinitError
from guestinit.linux import conntrack, sockets
from guestinit.linux.firewall import nft, redirects
from guestinit.linux.firewall.owner import Firewall, Wanted
from guestinit.linux.firewall.redirects import Rule, State
from guestinit.model import NFS_PORT, Forward, Mount, Move
from guestinit.runtime import child
from guestinit.runtime.logs import cause

log = logging.getLogger(__name__)

_TIMEOUT = 10


class Redirector:
    def __init__(self, firewall: Firewall) -> None:
        self._firewall = firewall
        self._prepared: set[str] = set()
        self._uncleared: dict[str, set[sockets.Server]] = {}  # by original address

    def prepare(self, mounts: Iterable[Mount]) -> None:
        """Has the kernel load the modules that a move would wait for. It adds no rule."""
        for mount in mounts:
            if (old := mount.route.via) and (family := nft.family(old)) not in self._prepared:
                self._prepared.add(family)
                script = redirects.render(family, {old: Rule(old, frozenset([mount.port]))})
                child.run(["nft", "--check", script], _TIMEOUT, "nft --check")
                with suppress(OSError):  # a move that meets the same failure tells of it
                    next(conntrack.entries(old), None)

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
        # Before version 4.1 the kernel reconnects from the same port, and would be held back.
        for original in new.keys() - self._firewall.redirects().keys():
            if not all(mount.minor_version for mount in moves[original].mounts):
                self._clear(original, new[original].target, servers)
        self._switch(new)
        hurry(servers)
        sockets.drop(old)
        # They were still in use a moment ago, so they may have been tracked again.
        for original, rule in new.items():
            self._clear(original, rule.target, servers)
        hurry(servers)

    def confirm(self, originals: Collection[str]) -> None:
        """Notes that I/O has got through. A rule that points home has then done its job."""

        def confirmed(wanted: Wanted) -> Wanted:
            rules = dict(wanted.redirects)
            for original in rules.keys() & originals:
                if (rule := rules.pop(original)).target != original:
                    rules[original] = rule._replace(state=State.WORKING)
            return wanted._replace(redirects=rules)

        self._firewall.route()
        self._firewall.apply(confirmed)

    def keep_only(self, originals: Collection[str]) -> None:
        """And the forwards'. Also puts back what the firewall or the routing table has lost."""

        def needed(wanted: Wanted) -> Wanted:
            kept = {*originals, *wanted.forwards}
            rules = {old: rule for old, rule in wanted.redirects.items() if old in kept}
            return wanted._replace(redirects=rules)

        if self._firewall.redirects():
            self._firewall.apply(needed)
        self._firewall.route()

    def forward(self, forwards: Mapping[str, Forward], in_use: Callable[[], set[str]]) -> None:
        """Makes these the only ones. An address that a mount connects to keeps the redirect that it
        has, or its lack of one: only a move changes that."""
        former: dict[str, Optional[Rule]] = {}

        def changed(wanted: Wanted) -> Wanted:
            free = {*forwards, *wanted.forwards} - in_use()
            rules = {old: rule for old, rule in wanted.redirects.items() if old not in free}
            for old in free & forwards.keys():
                if forwards[old].target not in ("", old):
                    rules[old] = Rule(forwards[old].target, frozenset([NFS_PORT]))
            earlier = {old: wanted.redirects.get(old) for old in free}
            former.update(each for each in earlier.items() if each[1] != rules.get(each[0]))
            shut = frozenset(old for old in free & forwards.keys() if not forwards[old].target)
            ports = {old: forward.ports for old, forward in forwards.items()}
            return wanted._replace(redirects=rules, forwards=ports, shut=shut)

        self._firewall.settle(changed)
        targets = self._firewall.forwards()
        for old, rule in former.items():
            target = targets.get(old) or old
            if old in in_use() and not conntrack.leads(old, target):
                self._put_back(old, rule)
            else:  # so that a mount which is waiting gets through with its next packet
                self._clear(old, target, {(old, NFS_PORT)})

    def _put_back(self, original: str, rule: Optional[Rule]) -> None:
        """For a mount that was made just before its forward changed, and has proved nothing."""

        def restored(wanted: Wanted) -> Wanted:
            rules = {old: each for old, each in wanted.redirects.items() if old != original}
            return wanted._replace(redirects={**rules, original: rule} if rule else rules)

        self._firewall.settle(restored)

    def finish(self) -> None:
        """Deletes the conntrack entries that a move could not."""
        for original, servers in self._uncleared.copy().items():
            rule = self._firewall.redirects().get(original)
            self._forget(original, rule.target if rule else original, servers)

    def _clear(self, original: str, target: str, servers: set[sockets.Server]) -> None:
        """A failure does not stop the move, since most connections meet no old entry."""
        try:
            self._forget(original, target, servers)
        except GuestinitError as error:
            log.warning("%s", error)

    def _forget(self, original: str, target: str, servers: set[sockets.Server]) -> None:
        try:
            conntrack.forget(original, target, servers)
            self._uncleared.pop(original, None)
        except OSError as error:
            self._uncleared[original] = servers
            risk = f"connections to {original} may not follow its redirect"
            raise GuestinitError(f"{risk}: conntrack: {cause(error)}") from error

    def _switch(self, new: Mapping[str, Rule]) -> None:
        self._firewall.apply(lambda wanted: wanted._replace(redirects={**wanted.redirects, **new}))
        if any(rule.target == original for original, rule in new.items()):
            self._firewall.route()  # or its own dead end would stop it
