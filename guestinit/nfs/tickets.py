"""The machine's Kerberos tickets, from the keytab and for the names that rpc.gssd would use."""

import encodings.idna  # noqa: F401 (for a child, which must not import)
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from guestinit.linux import nfsmount
from guestinit.model import is_address
from guestinit.nfs import gssapi
from guestinit.nfs.gssapi import GssError, Handshake
from guestinit.nfs.rpc import CredentialsError
from guestinit.runtime.store import read_text


class Tickets(NamedTuple):
    """For one server. They are kept in memory, so that a move seldom needs the KDC."""

    service: str = ""
    cache: bytes = b""


def keytab() -> str:
    files = [Path("/etc/nfs.conf"), *sorted(Path("/etc/nfs.conf.d").glob("*.conf"))]
    settings = nfsmount.parse("\n".join(map(read_text, files)))
    return settings.get(("gssd", ""), {}).get("keytab-file", "/etc/krb5.keytab")


def lack() -> str:
    """Why this guest can get no ticket, if that is plain without trying."""
    if not os.access(path := keytab(), os.R_OK):
        return f"there is no keytab to read at {path}"
    return "" if gssapi.library() else "libgssapi_krb5 is not installed"


def offer(host: str, kept: Tickets) -> tuple[Handshake, bytes, Tickets]:
    """A handshake with its first token, and the tickets to keep. For a child."""
    try:
        service = kept.service or f"nfs@{_server_name(host)}"
        with suppress(GssError):  # they expire
            if kept.cache:
                return _begin(service, kept.cache)
        return _begin(service, _log_in())
    except (GssError, OSError) as error:
        raise CredentialsError(f"this guest gets no Kerberos ticket for {host}: {error}") from None


def _begin(service: str, cache: bytes) -> tuple[Handshake, bytes, Tickets]:
    handshake = Handshake(cache, service)
    return handshake, handshake.step(), Tickets(service, handshake.tickets())


def _server_name(host: str) -> str:
    return socket.gethostbyaddr(host)[0] if is_address(host) or "." not in host else host


def _log_in() -> bytes:
    """As the first that the keytab has: Active Directory's account, or one of three services."""
    node = socket.gethostname()
    full, account = _full_name(node), f"{node.partition('.')[0]}$"
    for principal in (account, account.upper(), f"root/{full}", f"nfs/{full}", f"host/{full}"):
        with suppress(GssError):
            return gssapi.log_in(principal, keytab())
    return gssapi.log_in(None, keytab())


def _full_name(node: str) -> str:
    with suppress(OSError):
        return socket.getaddrinfo(node, None, flags=socket.AI_CANONNAME)[0][3].lower()
    return node
