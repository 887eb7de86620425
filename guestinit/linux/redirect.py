"""Moves mounts by having the firewall translate the address that the kernel believes in."""

from collections.abc import Callable, Collection, Mapping

from guestinit.linux import conntrack, sockets
from guestinit.linux.firewall import nft, redirects
from guestinit.linux.firewall.owner import Firewall, Wanted
from guestinit.linux.firewall.redirects import Rule, State
from guestinit.model import Move
from guestinit.runtime import child, programs

_TIMEOUT = 10


class Redirector:
    def __init__(self, firewall: Firewall) -> None:
        self.is_supported = firewall.is_installed and bool(programs.find("conntrack"))
        self._firewall = firewall
        self._prepared: set[str] = set()

    def prepare(self, original: str, port: int) -> None:
        """Has the kernel load the modules that a move would wait for. It adds no rule."""
        if (family := nft.family(original)) not in self._prepared:
            self._prepared.add(family)
            script = redirects.render(family, {original: Rule(original, frozenset([port]))})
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
        # Before version 4.1 the kernel reconnects from the same port, and would be held back.
        for original in new.keys() - self._firewall.redirects().keys():
            if not all(mount.minor_version for mount in moves[original].mounts):
                conntrack.forget(original, new[original].target, servers)
        self._switch(new)
        hurry(servers)
        sockets.drop(old)
        # They were still in use a moment ago, so they may have been tracked again.
        for original, rule in new.items():
            conntrack.forget(original, rule.target, servers)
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
        """Also puts back what the firewall or the routing table has lost."""

        def needed(wanted: Wanted) -> Wanted:
            rules = {old: rule for old, rule in wanted.redirects.items() if old in originals}
            return wanted._replace(redirects=rules)

        if self._firewall.redirects():
            self._firewall.apply(needed)
        self._firewall.route()

    def _switch(self, new: Mapping[str, Rule]) -> None:
        self._firewall.apply(lambda wanted: wanted._replace(redirects={**wanted.redirects, **new}))
        if any(rule.target == original for original, rule in new.items()):
            self._firewall.route()  # or its own dead end would stop it
