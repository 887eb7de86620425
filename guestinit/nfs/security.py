"""Speaks to a server as a mount does: over TLS, with Kerberos, or with neither.

Few guests need their libraries, so those are loaded on first use.
"""

from guestinit.model import Security
from guestinit.nfs.rpc import Caller, Connection


def encrypt(connection: Connection, version: int, security: Security) -> None:
    """For a new connection."""
    if security.transport:
        from guestinit.nfs import tls

        tls.start(connection, version, security)


def lack(security: Security) -> str:
    """Why we have no credentials of this kind. AUTH_SYS is then tried, which an export may take."""
    if not security.is_kerberos:
        return ""
    from guestinit.nfs import tickets

    return tickets.lack()


def authenticate(connection: Connection, security: Security) -> Caller:
    if not security.is_kerberos or lack(security):
        return connection
    from guestinit.nfs.kerberos import Kerberos

    return Kerberos(connection, security)


def secure(connection: Connection, version: int, security: Security) -> Caller:
    encrypt(connection, version, security)
    return authenticate(connection, security)
