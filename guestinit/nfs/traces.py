"""Knows the server that a mount was talking to, and that is still running, with no notes of it."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial

from guestinit.errors import GuestinitError
from guestinit.model import ClientId, Mount
from guestinit.nfs import portmapper
from guestinit.nfs.dialect import Dialect
from guestinit.nfs.rpc import Caller, Connection
from guestinit.nfs.v4 import Version4
from guestinit.runtime import jobs

_FIRST_UNRESERVED = 1024


def is_same_server(
    dialect: Dialect, old: str, mounts: Sequence[Mount], client_name: Callable[[Mount], bytes]
) -> bool:
    """As at the address `old`. Any of the guest's `mounts` that is there may tell."""
    theirs = [mount for mount in mounts if mount.address == old]
    # A mount that has moved before still shows its first server's port.
    ports = {mount.options.mountd_port for mount in theirs if mount.first_address == old}
    if _has_mountd(dialect.connection, {port for port in ports if port >= _FIRST_UNRESERVED}):
        return True
    clients = {(client_name(m), m.minor_version) for m in _one_for_each_client(theirs)}
    others = {(m.address, m.port) for m in mounts if m.version == 4 and m.address != old}
    firsts = {m.first_address for m in mounts if m.version == 4}
    if dialect.connection.address in firsts.union(address for address, _ in others):
        return False
    has_client = any(name and dialect.has_client(name, minor) for name, minor in clients)
    return has_client and not _is_any_of(dialect, others)


def _has_mountd(connection: Caller, ports: set[int]) -> bool:
    """Unless it is given a port, mountd draws one for each protocol whenever it starts."""
    if not ports:
        return False
    with suppress(GuestinitError), portmapper.at(connection.address, connection.timeout) as mapper:
        drawn = {mapper.port_of(portmapper.MOUNTD, udp) for udp in (False, True)} - {0}
        return len(drawn) == 2 and not drawn.isdisjoint(ports)
    return False


def _one_for_each_client(mounts: Sequence[Mount]) -> list[Mount]:
    """The kernel hides the minor version of a mount that is detached."""
    found = {
        (mount.first_address, minor): mount._replace(minor_version=minor)
        for mount in mounts
        for minor in ([mount.minor_version] if mount.is_shown else range(3))
        if mount.version == 4
    }
    return [*found.values()]


def _is_any_of(dialect: Dialect, servers: set[tuple[str, int]]) -> bool:
    """The kernel has one name for all its servers, so another mount may have given it there."""
    if not servers:
        return False
    if (client := dialect.register()) is None:
        return True
    knows = partial(_knows, client, dialect.connection.timeout)
    answers = [jobs.submit(partial(knows, *server)) for server in servers]
    return any(answer.result() for answer in answers)


def _knows(client: ClientId, timeout: float, address: str, port: int) -> bool:
    with suppress(GuestinitError), closing(Connection(address, port, timeout)) as connection:
        return Version4(connection).knows(client)
    return False
