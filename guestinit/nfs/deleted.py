"""Tells a mounted folder that has been deleted from an export that this guest is not offered."""

from contextlib import suppress
from typing import Optional

from guestinit.errors import GuestinitError
from guestinit.model import Identity, Mount, ancestors
from guestinit.nfs.dialect import Dialect, GoneError
from guestinit.nfs.export import Export
from guestinit.nfs.rpc import RefusedError
from guestinit.runtime import routes


def is_deleted(dialect: Dialect, mount: Mount, known: Optional[Identity]) -> bool:
    """Whether the server has a folder above it on the same file system, and has lost this one.
    Exports differ by client, so that shows nothing to a guest that calls from another address."""
    sources = {routes.source_for(at) for at in (mount.address, dialect.connection.address)}
    if known is None or not mount.export or len(sources) > 1:
        return False
    with suppress(GuestinitError):  # a mountd that is out of reach must not change the verdict
        with suppress(GoneError):
            Export(dialect, mount.export, known.root).top()
            return False
        for folder in (*ancestors(mount.export), "/"):
            with suppress(RefusedError):
                return Export(dialect, folder).top().fsid == known.fsid
    return False
