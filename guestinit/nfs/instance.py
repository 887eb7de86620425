"""Tells one run of one server from a restart, another node or a copy, at any of its addresses."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Optional

from guestinit.model import LEASE, ClientId, Identity, Instance
from guestinit.nfs import receipts
from guestinit.nfs.dialect import Dialect, NotReadyError
from guestinit.nfs.export import Export
from guestinit.nfs.rpc import RefusedError, UnavailableError


def _renewal(client: ClientId) -> float:
    """When it needs a successor, so that one always outlasts an outage of most of a lease."""
    return client.made + max(client.lease / 3, 1)


def has_signs(instance: Instance) -> bool:
    return bool(instance.client) or _is_telling(instance.verifier)


def _is_telling(verifier: bytes) -> bool:
    """Ganesha's is the second in which it started, which two nodes can share."""
    return any(verifier[:4]) and any(verifier[4:])


def _follows(later: ClientId, earlier: ClientId) -> bool:
    """Linux's server numbers clients by the second in which it started, and a count that begins at
    random. That still tells when the earlier one has lapsed."""
    count, before = (int.from_bytes(each.number[4:], "little") for each in (later, earlier))
    is_random = any(earlier.number[4:6]) and any(earlier.number[6:])
    return is_random and later.number[:4] == earlier.number[:4] and 0 < count - before < 1 << 18


class Signs:
    """Those of the server at one address."""

    def __init__(self, version4: Callable[[], AbstractContextManager[Dialect]]) -> None:
        self.renews_at = 0.0  # when a new client id is due
        self._version4 = version4
        self._client: Optional[ClientId] = None
        self._known: dict[ClientId, bool] = {}

    def doubt(self) -> None:
        """A new connection may lead to another server."""
        self.renews_at, self._known = 0, {}

    def show(self, export: Export, notes: Identity) -> bool:
        """Whether it is the instance that gave these notes. False also if there is no telling."""
        client, verifier = notes.instance
        if client and self._knows(client):
            return True
        # A virtual machine that was rolled back with its memory still has the verifier.
        if client and time.monotonic() < client.made + client.lease:
            return False
        if client and (latest := self.client()) and _follows(latest, client):
            return True
        return _is_telling(verifier) and receipts.commit(export, notes.receipts)[1] == verifier

    def take(self, export: Export, notes: Optional[Identity]) -> Instance:
        """Before the mount writes there. Later, a clock that was set back looks like a copy."""
        if (client := self.client()) or notes is None or export.dialect.version != 3:
            return Instance(client)
        return Instance(verifier=receipts.commit(export, notes.receipts)[1])

    def client(self, spare: Optional[ClientId] = None) -> Optional[ClientId]:
        """One that the server knows, and will for most of a lease. None without version 4."""
        now, client = time.monotonic(), self._client or spare
        if now >= self.renews_at:
            is_good = client and now < _renewal(client) and self._knows(client)
            self._client = client = client if is_good else self._register()
            self._known = {client: True} if client else {}
            self.renews_at = _renewal(client) if client else now + LEASE
        return self._client

    def _register(self) -> Optional[ClientId]:
        made = time.monotonic()
        with self._version4() as server, suppress(RefusedError, UnavailableError, NotReadyError):
            if client := server.register():
                return client._replace(made=made)
        return None

    def _knows(self, client: ClientId) -> bool:
        if client not in self._known:
            with self._version4() as server:
                self._known[client] = server.knows(client)
        return self._known[client]
