"""Asks a name's own servers, which know of a change that a resolver's cache still hides."""

import random
import threading
import time
from collections.abc import Sequence
from typing import Optional

from cachetools import TTLCache

from guestinit.sources.dns.query import Reply, Server, ask, in_order
from guestinit.sources.schedule import AUTHORITY_GAP

PORT = 53
_TIMEOUT = 0.5
_AFTER_SILENCE, REMEMBERED_FOR = 15, 300  # seconds
_MOST_ALIASES, _MOST_SERVERS, _MOST_LEVELS = 3, 2, 8


class Authority:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._servers: TTLCache[str, list[str]] = TTLCache(4096, REMEMBERED_FOR)
        self._next: dict[str, float] = {}

    def addresses(self, name: str, resolver: Server) -> Optional[tuple[str, ...]]:
        """None if it is too soon to ask again, or they cannot be found or reached."""
        if time.monotonic() < self._next.get(name, 0):
            return None
        found = self.follow(name, resolver, "A", "AAAA")
        self._next[name] = time.monotonic() + (_AFTER_SILENCE if found is None else AUTHORITY_GAP)
        return found

    def follow(
        self, name: str, resolver: Server, kind: str, otherwise: str = ""
    ) -> Optional[tuple[str, ...]]:
        """Whenever it is called, so the caller must pay for it."""
        name = name.lower().rstrip(".") + "."
        for _ in range(_MOST_ALIASES):
            with self._lock:  # so that names of one zone look for its servers once
                servers = self._servers_of(name, resolver, _MOST_LEVELS)
            reply = _ask_any(servers, name, kind)
            is_empty = reply and not reply.records and (reply.name, reply.code) == (name, "NOERROR")
            if is_empty and otherwise:
                reply = _ask_any(servers, name, otherwise)
            if reply is None or reply.records or reply.name == name:
                return reply and in_order(reply.records)
            name = reply.name  # a CNAME into another zone
        return None

    def _servers_of(self, name: str, resolver: Server, levels: int) -> list[str]:
        """Those of the nearest zone at or above the name, short of a top-level one."""
        if name.count(".") < 2 or not levels:
            return []
        if (servers := self._servers.get(name)) is None:
            reply = ask(resolver, name, "NS", _TIMEOUT)
            if reply is None:
                return []
            if reply.records and reply.name == name:
                hosts = random.sample(reply.records, min(len(reply.records), _MOST_SERVERS))
                servers = [address for host in hosts for address in _address_of(host, resolver)]
            else:
                servers = self._servers_of(name.partition(".")[2], resolver, levels - 1)
            self._servers[name] = servers
        return servers


def _address_of(host: str, resolver: Server) -> tuple[str, ...]:
    replies = (ask(resolver, host, kind, _TIMEOUT) for kind in ("A", "AAAA"))
    return next((reply.records[:1] for reply in replies if reply and reply.records), ())


def _ask_any(servers: Sequence[str], name: str, kind: str) -> Optional[Reply]:
    replies = (ask((address, PORT), name, kind, _TIMEOUT) for address in servers)
    return next((each for each in replies if each and each.is_answer), None)
