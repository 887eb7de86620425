"""Tells one run of one server from a restart, another node or a copy, at any of its addresses."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Optional

from guestinit.model import ClientId, Instance, Receipt
from guestinit.nfs import receipts
from guestinit.nfs.dialect import Dialect, NotReadyError
from guestinit.nfs.export import Export
from guestinit.nfs.rpc import RefusedError, UnavailableError


def renewal(client: ClientId) -> float:
    """When it needs a successor, so that one always outlasts an outage of most of a lease."""
    return client.made + max(client.lease / 3, 1)


def register(version4: Dialect) -> Optional[ClientId]:
    made = time.monotonic()
    with suppress(RefusedError, UnavailableError, NotReadyError):
        if client := version4.register():
            with suppress(RefusedError):  # it may export nothing to this guest on version 4
                client = client._replace(lease=version4.lease() or client.lease)
            return client._replace(made=made)
    return None


def is_running(
    instance: Instance, knows: Callable[[ClientId], bool], export: Export, files: Sequence[Receipt]
) -> bool:
    """Whether this server is that instance. False also if there is no telling."""
    if client := instance.client:
        if knows(client):
            return True
        # A virtual machine that was rolled back with its memory still has the verifier.
        if time.monotonic() < client.made + client.lease:
            return False
    # Ganesha's is the second in which it started, which two nodes can share.
    is_telling = any(instance.verifier[:4]) and any(instance.verifier[4:])
    return is_telling and receipts.commit(export, files)[1] == instance.verifier
