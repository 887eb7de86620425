"""The DNS cache: lookups within their TTL, and each name's last good addresses."""

import time
from collections.abc import Collection
from typing import Any, NamedTuple, Optional

from cachetools import TLRUCache

from guestinit.config import Config
from guestinit.model import Machine
from guestinit.runtime.store import Store
from guestinit.sources import saved
from guestinit.sources.dns.hosts import in_order
from guestinit.sources.schedule import MIN_TTL, Attempt

MOST_NAMES = 2048  # a name and a CNS name for each volume


class Lookup(NamedTuple):
    addresses: tuple[str, ...] = ()  # the last good answer
    source: str = "dns"
    attempt: Optional[Attempt] = None  # None if it is from an earlier boot
    error: Optional[str] = None


class Lookups:
    """Kept on disk too, so that a TTL binds a loop of commands or restarts."""

    def __init__(self, config: Config, machine: Machine) -> None:
        self._lasting = Store(config.state_dir, machine.identity)
        self._current = Store(config.run_dir, f"{machine.identity} {machine.boot}", durable=False)
        self._kept = self._lasting.read("dns.json", _decode_lasting) or {}
        self._last = {**self._kept, **(self._current.read("dns.latest", _decode_current) or {})}
        self._fresh: TLRUCache[str, Lookup] = TLRUCache(MOST_NAMES, _expiry, time.monotonic)
        self._fresh.update(self._last)
        self._changed = False

    def fresh(self, name: str) -> Optional[Lookup]:
        try:
            return self._fresh[name]
        except KeyError:
            return None

    def last(self, name: str) -> Optional[Lookup]:
        return self._last.get(name)

    def add(self, name: str, lookup: Lookup) -> None:
        self._fresh[name] = self._last[name] = lookup
        self._changed = True

    def save(self, wanted: Optional[Collection[str]]) -> None:
        """Forgets the other names, if it is known which are wanted."""
        if not self._changed:
            return
        self._changed = False
        if wanted is not None:
            self._last = {name: each for name, each in self._last.items() if name in wanted}
        current = {
            name: [each.addresses, each.source, saved.attempt_fields(each.attempt), each.error]
            for name, each in self._last.items()
            if each.attempt
        }
        self._current.write("dns.latest", {"names": current}, public=True)
        good = {n: Lookup(e.addresses, e.source) for n, e in self._last.items() if e.addresses}
        fields = {name: [each.addresses, each.source] for name, each in good.items()}
        if good != self._kept and self._lasting.write("dns.json", {"names": fields}, public=True):
            self._kept = good


def _expiry(_name: str, lookup: Lookup, now: float) -> float:
    attempt = lookup.attempt
    return attempt.ended + max(MIN_TTL, attempt.ttl or 0) if attempt else now


def _decode_lasting(fields: Any) -> dict[str, Lookup]:
    return {
        name: Lookup(in_order(addresses), saved.text(source))
        for name, (addresses, source) in fields["names"].items()
    }


def _decode_current(fields: Any) -> dict[str, Lookup]:
    return {
        name: Lookup(
            in_order(addresses),
            saved.text(source),
            saved.attempt(attempt, time.monotonic()),
            None if error is None else saved.text(error),
        )
        for name, (addresses, source, attempt, error) in fields["names"].items()
    }
