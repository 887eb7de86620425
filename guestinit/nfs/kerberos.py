"""RPCSEC_GSS (RFC 2203): calls that are made as the machine's principal, whoever the user is."""

import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple, Optional

from cachetools import TTLCache

from guestinit.errors import HungError
from guestinit.model import ROOT_USER, Security, User
from guestinit.nfs import tickets
from guestinit.nfs.dialect import NFS_PROGRAM, NULL
from guestinit.nfs.gssapi import Context, GssError
from guestinit.nfs.rpc import (
    NO_AUTH,
    Caller,
    Connection,
    CredentialsError,
    RefusedError,
    RejectedError,
    ResetError,
    UnauthenticatedError,
    decode_reply,
    verifier,
)
from guestinit.nfs.tickets import Tickets
from guestinit.nfs.xdr import MalformedError, Reader, opaque, u32
from guestinit.runtime import child

_RPCSEC_GSS, _DATA, _INIT = 6, 0, 1
_PLAIN, _SIGNED, _SEALED = 1, 2, 3
_SERVICES = {"krb5": _PLAIN, "krb5i": _SIGNED, "krb5p": _SEALED}
_TIMEOUT, _RETRY_AFTER, _KEPT_FOR = 8, 10, 24 * 3600  # seconds

_lock = threading.Lock()
_tickets: TTLCache[str, Tickets] = TTLCache(1024, _KEPT_FOR)  # by host
_failures: TTLCache[str, str] = TTLCache(1024, _RETRY_AFTER)  # which spares the KDC
# A server keeps each until its ticket expires, so they serve one connection after another.
_idle: TTLCache[tuple[str, str, int], list["_Session"]] = TTLCache(1024, _KEPT_FOR)


class _Grant(NamedTuple):
    handle: bytes
    window: int  # how many calls may be under way
    context: bytes


def _credential(step: int, number: int, service: int, handle: bytes) -> bytes:
    return u32(_RPCSEC_GSS) + opaque(u32(1, step, number, service) + opaque(handle))


class _Session:
    """A context that a server has granted. It serves one thread at a time."""

    def __init__(self, grant: _Grant) -> None:
        self._grant, self._context, self._number = grant, Context(grant.context), 0

    def calls(
        self,
        connection: Connection,
        procedure: tuple[int, int, int],
        arguments: Sequence[bytes],
        service: int,
    ) -> list[Reader]:
        results, window = [], self._grant.window
        for start in range(0, len(arguments), window):
            numbered = dict(enumerate(arguments[start:][:window], self._number + 1))
            self._number += len(numbered)
            bodies = [partial(self._seal, service, *each) for each in numbered.items()]
            for number, reply in zip(numbered, connection.exchange(procedure, bodies)):
                results.append(self._open(service, number, *reply))
        return results

    def _seal(self, service: int, number: int, arguments: bytes, header: bytes) -> bytes:
        credential = _credential(_DATA, number, service, self._grant.handle)
        data = u32(number) + arguments
        if service == _SIGNED:
            arguments = opaque(data) + opaque(self._context.sign(data))
        elif service == _SEALED:
            arguments = opaque(self._context.wrap(data))
        signature = self._context.sign(header + credential)
        return credential + u32(_RPCSEC_GSS) + opaque(signature) + arguments

    def _open(self, service: int, number: int, xid: int, record: bytes) -> Reader:
        reply = decode_reply(xid, record)
        self._context.verify(u32(number), verifier(record))
        if service == _PLAIN:
            return reply
        data = reply.opaque()
        if service == _SIGNED:
            self._context.verify(data, reply.opaque())
        results = Reader(data if service == _SIGNED else self._context.unwrap(data))
        if results.u32() != number:
            raise MalformedError("its reply does not belong to the call")
        return results


class Kerberos(Caller):
    is_one_user = True

    def __init__(self, connection: Connection, security: Security) -> None:
        self.address, self.timeout = connection.address, connection.timeout
        self._connection, self._host = connection, security.host
        self._service = _SERVICES[security.flavour]

    def calls(
        self,
        program: int,
        version: int,
        procedure: int,
        arguments: Sequence[bytes],
        user: User = ROOT_USER,
    ) -> list[Reader]:
        connection, called = self._connection, (program, version, procedure)
        if procedure == NULL:
            return connection.calls(*called, arguments)
        with _lock:
            idle = _idle.setdefault((self._host, self.address, connection.port), [])
            kept = idle.pop() if idle else None
        for session in (kept, None) if kept else (None,):
            session = session or _Session(self._negotiate(version))
            try:
                return session.calls(connection, called, arguments, self._service)
            except (UnauthenticatedError, GssError):  # it has expired, or the server has changed
                session = None
            finally:
                idle.extend(filter(None, [session]))
        raise RejectedError("it denies this guest's Kerberos principal access")

    def _negotiate(self, version: int) -> _Grant:
        self._connection.call(NFS_PROGRAM, version, NULL)  # silence must not pass for our fault
        host, server = self._host, (self.address, self._connection.port, self.timeout)
        with _lock:
            kept, failure = _tickets.get(host, Tickets()), _failures.get(host)
        if failure:
            raise CredentialsError(failure)
        try:
            task = f"getting a Kerberos ticket for {host}"
            grant, kept = child.call(task, _TIMEOUT, _shake_hands, server, version, host, kept)
        except (CredentialsError, HungError) as error:
            with _lock:
                _failures[host] = str(error)
            raise CredentialsError(str(error)) from None
        with _lock:  # a ticket that is refused may be from before its server got a new key
            _tickets[host] = kept if grant else Tickets(kept.service)
        if grant is None:
            raise RejectedError(f"it does not take a Kerberos ticket for {kept.service}")
        return grant


def _shake_hands(
    server: tuple[str, int, float], version: int, host: str, kept: Tickets
) -> tuple[Optional[_Grant], Tickets]:
    """In a child. It has its own connection, which a server without Kerberos would close."""
    handshake, token, kept = tickets.offer(host, kept)
    body = _credential(_INIT, 0, _PLAIN, b"") + NO_AUTH + opaque(token)
    with closing(Connection(*server)) as connection, suppress(RefusedError, ResetError, GssError):
        ((xid, record),) = connection.exchange((NFS_PROGRAM, version, NULL), [lambda _: body])
        reply = decode_reply(xid, record)
        handle, status, _, window = reply.opaque(), reply.u32(), reply.u32(), reply.u32()
        if window and not status:
            handshake.step(reply.opaque())
            return _Grant(handle, window, handshake.context()), kept
    return None, kept
