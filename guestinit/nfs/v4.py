"""NFS version 4. Minor version 0 (RFC 7530) needs no state, so a session (RFC 8881) is opened
only on a server that has turned it off."""

import grp
import os
import posixpath
import pwd
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Callable, Optional

from guestinit.errors import GuestinitError
from guestinit.model import ROOT_USER, ClientId, Offer, User
from guestinit.nfs.dialect import (
    EVERY_RIGHT,
    NFS_PROGRAM,
    SYMLINK,
    Attributes,
    Dialect,
    Listing,
    NotReadyError,
    require_success,
)
from guestinit.nfs.rpc import Caller, RefusedError, UnavailableError
from guestinit.nfs.xdr import MalformedError, Reader, opaque, u32, u64

_COMPOUND, _LOCKT, _WRITE_LOCK = 1, 13, 2
_ACCESS, _COMMIT, _GETATTR, _GETFH, _LOOKUP, _PUTFH, _PUTROOTFH = 3, 5, 9, 10, 15, 22, 24
_READDIR, _READLINK, _REMOVE, _RENEW, _SETCLIENTID, _SETCLIENTID_CONFIRM = 26, 27, 28, 30, 35, 36
_EXCHANGE_ID, _CREATE_SESSION, _DESTROY_SESSION, _SEQUENCE, _DESTROY_CLIENTID = 42, 43, 44, 53, 57
_DENIED, _GRACE, _MINOR_VERS_MISMATCH, _CONFIRMED = 10010, 10013, 10021, 1 << 31
_NOT_PERMITTED, _NO_ENTRY, _NOT_SAME, _UPDATE = 1, 2, 10027, 1 << 30
_CLID_INUSE, _NOBODY, _ILLUMOS_HANDLE = 10017, (65534, 65534), 32
_MOST_LINKS, _PAGE_SIZE = 40, 1 << 15
_CHANNEL = u32(0, 8192, 2 * _PAGE_SIZE, 1024, 8, 1, 0)
_NO_CALLBACKS = u32(0) + opaque(b"tcp") + opaque(b"0.0.0.0.0.0") + u32(0)

_TYPE, _FSID, _LEASE, _ERROR, _FILEID, _MODE, _OWNER, _GROUP = 1, 8, 10, 11, 20, 33, 36, 37
_SUPPORTED, _OPEN_ARGUMENTS = 0, 86
_TIMES = _TIME_ACCESS, _TIME_METADATA = 47, 52
_PLAIN = _TYPE, _FSID, _FILEID, _MODE, _OWNER, _GROUP
# In bytes, or 0 for a string.
_SIZES = {_TYPE: 4, _FSID: 16, _LEASE: 4, _ERROR: 4, _FILEID: 8, _MODE: 4, _OWNER: 0, _GROUP: 0}
_SIZES |= dict.fromkeys(_TIMES, 12)


class _Values(dict[int, bytes]):
    """Attributes by number."""

    def __missing__(self, _: int) -> bytes:
        raise RefusedError("it does not report a file's id, owner or times")


def _id_of(principal: bytes, look_up: Callable[[str], int]) -> int:
    """A server gives a number, or NAME@DOMAIN for the guest to map as idmapd would."""
    name = principal.decode(errors="replace").partition("@")[0]
    with suppress(KeyError, ValueError):
        return (int(name) if name.isdecimal() else look_up(name)) & 0xFFFFFFFF
    return 0


def _request(minor: int, *operations: bytes) -> bytes:
    return u32(0, minor, len(operations)) + b"".join(operations)  # with an empty tag


def _last_result(reply: Reader, operations: int) -> Reader:
    status = reply.u32()
    if status == _MINOR_VERS_MISMATCH:
        raise UnavailableError("it offers neither NFS 4.0 nor 4.1")
    require_success(status)
    reply.opaque(), reply.u32()  # the tag and the number of results
    for _ in range(operations):
        operation = reply.u32()
        require_success(reply.u32())
        if operation == _SEQUENCE:
            reply.take(36)
    return reply


def _bitmap(*attributes: int) -> bytes:
    wanted = sum(1 << attribute for attribute in attributes)
    return u32(2, wanted & 0xFFFFFFFF, wanted >> 32)


def _read_bitmap(reply: Reader) -> int:
    words = Reader(reply.take(4 * (count := reply.u32())))
    return sum(words.u32() << 32 * index for index in range(count))


def _values(reply: Reader) -> _Values:
    given = _read_bitmap(reply)
    if given & ~sum(1 << attribute for attribute in _SIZES):
        raise MalformedError("its reply has attributes that were not asked for")
    data, sizes = Reader(reply.opaque()), sorted(_SIZES.items())
    return _Values(
        {n: data.take(size) if size else data.opaque() for n, size in sizes if given >> n & 1}
    )


def _attributes(values: _Values, times: bool) -> Attributes:
    fixed = Reader(values[_TYPE] + values[_FSID] + values[_FILEID])
    kind, fsid, fileid = fixed.u32(), (fixed.u64(), fixed.u64()), fixed.u64()
    stamps = [Reader(values[each] if times else bytes(12)) for each in _TIMES]
    accessed, changed = (stamp.u64() * 10**9 + stamp.u32() for stamp in stamps)
    terms = b" ".join(values.get(each, b"") for each in (_MODE, _OWNER, _GROUP))
    return Attributes(fsid, fileid, changed, accessed, kind, terms)


def _new_owner() -> bytes:
    """One of our own, or the server would take us for the kernel's client rebooting."""
    return os.urandom(8) + opaque(b"guestinit " + os.urandom(12).hex().encode())


class Version4(Dialect):
    version = 4

    def __init__(self, connection: Caller, session_minor: int = 1) -> None:
        super().__init__(connection)
        self._minor = session_minor
        self._client = b""
        self._session: Optional[bytes] = None
        self._sequence = 0

    def require_minor_version(self, minor: int) -> None:
        try:
            with suppress(RefusedError):  # for want of a session, which shows that it knows of them
                self._send(minor, u32(_PUTROOTFH))
        except UnavailableError:
            raise UnavailableError(f"it does not offer NFS version 4.{minor}") from None

    def attributes(self, handle: bytes, user: User = ROOT_USER, times: bool = False) -> Attributes:
        return _attributes(self._getattr(handle, user, *_PLAIN, *_TIMES * times), times)

    def attributes_of(
        self, handles: Sequence[bytes], times: bool = False
    ) -> Mapping[bytes, Attributes]:
        if self._session:  # which has one slot
            return {}
        ask, found = u32(_GETATTR) + _bitmap(*_PLAIN, *_TIMES * times), {}
        requests = [_request(0, u32(_PUTFH) + opaque(handle), ask) for handle in handles]
        replies = self.connection.calls(NFS_PROGRAM, 4, _COMPOUND, requests)
        for handle, reply in zip(handles, replies):
            with suppress(GuestinitError):
                found[handle] = _attributes(_values(_last_result(reply, 2)), times)
        return found

    def rights(self, handle: bytes, user: User) -> int:
        reply = self._on(handle, user, u32(_ACCESS, EVERY_RIGHT))
        judged, given = reply.u32(), reply.u32()
        return self._with_the_exports(judged & given, handle)

    def write_verifier(self, file: bytes, user: User) -> bytes:
        return self._on(file, user, u32(_COMMIT) + u64(0) + u32(1)).take(8)

    def register(self) -> Optional[ClientId]:
        try:
            client = self._set_client_id(_new_owner())
        except UnavailableError:
            client = self._exchange_id(_new_owner())[0]
        with suppress(RefusedError):  # it may export nothing to this guest on version 4
            values = _values(self._compound(u32(_PUTROOTFH), u32(_GETATTR) + _bitmap(_LEASE)))
            client = client._replace(lease=Reader(values[_LEASE]).u32() or client.lease)
        return client

    def knows(self, client: ClientId) -> bool:
        """A twin may have given the same number to another, so it must tie ours to our owner."""
        with suppress(RefusedError, UnavailableError, NotReadyError):
            if client.minor_version:
                with suppress(RefusedError):  # if it has been confirmed before
                    self._send(self._minor, u32(_DESTROY_SESSION) + self._create_session(client))
                again, reply = self._exchange_id(client.owner)
                return bool(reply.u32() & _CONFIRMED) and again.number == client.number
            with suppress(RefusedError):
                self._send(0, u32(_SETCLIENTID_CONFIRM) + client.number + client.confirmation)
            self._send(0, u32(_RENEW) + client.number)
            return self._set_client_id(client.owner).number == client.number
        return False

    def has_client(self, name: bytes, minor: int) -> bool:
        """An update with the wrong verifier is refused, in words that tell (RFC 8881, 18.35.4).
        A server that would not refuse it is found out with a name that nobody has."""
        if not minor:
            return self._is_in_use(name)

        def update(owner: bytes) -> int:
            request = _request(minor, u32(_EXCHANGE_ID) + owner + u32(_UPDATE, 0, 0))
            return self.connection.call(NFS_PROGRAM, 4, _COMPOUND, request).u32()

        if update(_new_owner()) != _NO_ENTRY:
            return False
        return update(os.urandom(8) + opaque(name)) in (_NOT_SAME, _NOT_PERMITTED)

    def calls_back_for_times(self) -> bool:
        """Those do that know RFC 9754, as Linux's server has since 6.14."""
        newest = Version4(self.connection, session_minor=2)
        try:
            with suppress(RefusedError, UnavailableError):
                newest._session = newest._open_session()
                reply = newest._compound(u32(_PUTROOTFH), u32(_GETATTR) + _bitmap(_SUPPORTED))
                _read_bitmap(reply)
                return bool(_read_bitmap(Reader(reply.opaque())) >> _OPEN_ARGUMENTS & 1)
            return False
        finally:
            newest.finish()

    def introduce(self) -> tuple[bytes, bytes]:
        """A new client id that is never confirmed, and from version 4.1 the server's scope."""
        with suppress(RefusedError, UnavailableError):
            client, reply = self._exchange_id(_new_owner())
            reply.take(16), reply.opaque()  # its flags, no protection, and the server's owner
            return client.number, reply.opaque()
        return self._set_client_id(_new_owner()).number, b""

    def has_lock(self, file: bytes, user: User, byte: int, owner: bytes) -> bool:
        """Whether the holder of that byte has a name that begins so. A server that is in its grace
        period will not say, and then the holder cannot yet have given the lock up."""
        client = self._set_client_id(_new_owner())
        self._send(0, u32(_SETCLIENTID_CONFIRM) + client.number + client.confirmation)
        test = u32(_LOCKT, _WRITE_LOCK) + u64(byte) + u64(1) + client.number + opaque(b"guestinit")
        request = _request(0, u32(_PUTFH) + opaque(file), test)
        reply = self.connection.call(NFS_PROGRAM, 4, _COMPOUND, request, user)
        if (status := reply.u32()) != _DENIED:
            return status == _GRACE
        reply.opaque(), reply.take(48)  # the tag, the results' heads, the lock and its client's id
        return reply.opaque().startswith(owner)

    def owner(self, handle: bytes) -> User:
        values = self._getattr(handle, ROOT_USER, _OWNER, _GROUP)
        uid = _id_of(values[_OWNER], lambda name: pwd.getpwnam(name).pw_uid)
        return uid, _id_of(values[_GROUP], lambda name: grp.getgrnam(name).gr_gid)

    def open_export(self, export: str) -> tuple[bytes, Offer]:
        """Follows symlinks as the kernel does: in version 3 that is mountd's work."""
        root, path = self._compound(u32(_PUTROOTFH), u32(_GETFH)).opaque(), export
        for _ in range(_MOST_LINKS):
            handle, parts = root, [*filter(None, path.split("/"))]
            for depth, name in enumerate(parts):
                handle = self.lookup(handle, os.fsencode(name))
                if self._getattr(handle, ROOT_USER, _TYPE)[_TYPE] == u32(SYMLINK):
                    target = os.fsdecode(self._on(handle, ROOT_USER, u32(_READLINK)).opaque())
                    way = posixpath.join("/", *parts[:depth], target, *parts[depth + 1 :])
                    path = posixpath.normpath(way)
                    break
            else:
                return handle, Offer(4, leads_to="" if path == export else path)
        raise RefusedError("that path has a loop of symlinks in it")

    def names(self, directory: bytes, user: User = ROOT_USER) -> list[bytes]:
        reply = self._on(directory, user, u32(_READDIR) + u64(0) + bytes(8) + u32(1024, 2048, 0))
        reply.take(8)
        names = []
        while reply.u32():
            reply.u64()
            names.append(reply.opaque())
            reply.take(4 * reply.u32()), reply.opaque()  # no attributes were asked for
        return names

    def listing(self, directory: bytes, page: bytes, user: User = ROOT_USER) -> Listing:
        wanted = u32(_PAGE_SIZE, _PAGE_SIZE) + _bitmap(_ERROR, *_PLAIN, *_TIMES)
        reply = self._on(directory, user, u32(_READDIR) + page + wanted)
        verifier, cookie, entries = reply.take(8), b"", {}
        while reply.u32():
            cookie, name, values = reply.take(8), reply.opaque(), _values(reply)
            with suppress(RefusedError):  # it gave an error in their place
                entries[name] = _attributes(values, times=True)
        return Listing(entries, b"" if reply.u32() or not cookie else cookie + verifier)

    def lookup(self, directory: bytes, name: bytes, user: User = ROOT_USER) -> bytes:
        return self._on(directory, user, u32(_LOOKUP) + opaque(name), u32(_GETFH)).opaque()

    def finish(self) -> None:
        session, self._session = self._session, None
        if session:
            with suppress(GuestinitError):
                self._send(self._minor, u32(_DESTROY_SESSION) + session)
                self._send(self._minor, u32(_DESTROY_CLIENTID) + self._client)

    def _is_in_use(self, name: bytes) -> bool:
        """Another user cannot take the name of a 4.0 client that has state (RFC 7530, 9.1.2).
        Only Linux's server is asked, known by its handle. Another might take it for a reboot."""
        with suppress(RefusedError, UnavailableError):
            root = self._send(0, u32(_PUTROOTFH), u32(_GETFH)).opaque()
            if root.startswith(b"\1\0") and len(root) < _ILLUMOS_HANDLE:
                claim = _request(0, u32(_SETCLIENTID) + bytes(8) + opaque(name) + _NO_CALLBACKS)
                reply = self.connection.call(NFS_PROGRAM, 4, _COMPOUND, claim, _NOBODY)
                return reply.u32() == _CLID_INUSE
        return False

    def _remove(self, handle: bytes, name: bytes) -> None:
        try:
            self._on(handle, ROOT_USER, u32(_REMOVE) + opaque(name))
        except NotReadyError:  # in a grace period, which has no delegation for a commit to recall
            self.write_verifier(handle, ROOT_USER)

    def _getattr(self, handle: bytes, user: User, *attributes: int) -> _Values:
        return _values(self._on(handle, user, u32(_GETATTR) + _bitmap(*attributes)))

    def _on(self, handle: bytes, user: User, *operations: bytes) -> Reader:
        return self._compound(u32(_PUTFH) + opaque(handle), *operations, user=user)

    def _compound(self, *operations: bytes, user: User = ROOT_USER) -> Reader:
        if self._session is None:
            try:
                return self._send(0, *operations, user=user)
            except UnavailableError:
                self._session = self._open_session()
        self._sequence += 1
        sequence = u32(_SEQUENCE) + self._session + u32(self._sequence, 0, 0, 0)
        return self._send(self._minor, sequence, *operations, user=user)

    def _open_session(self) -> bytes:
        client, _ = self._exchange_id(_new_owner())
        self._client, self._sequence = client.number, 0
        return self._create_session(client)

    def _set_client_id(self, owner: bytes) -> ClientId:
        reply = self._send(0, u32(_SETCLIENTID) + owner + _NO_CALLBACKS)
        return ClientId(0, owner, reply.take(8), reply.take(8))

    def _exchange_id(self, owner: bytes) -> tuple[ClientId, Reader]:
        """And the rest of the reply, which begins with its flags."""
        reply = self._send(self._minor, u32(_EXCHANGE_ID) + owner + u32(0, 0, 0))
        return ClientId(1, owner, reply.take(8), reply.take(4)), reply

    def _create_session(self, client: ClientId) -> bytes:
        request = client.number + client.confirmation + u32(0) + _CHANNEL * 2 + u32(0, 1, 0)
        return self._send(self._minor, u32(_CREATE_SESSION) + request).take(16)

    def _send(self, minor: int, *operations: bytes, user: User = ROOT_USER) -> Reader:
        """Returns a reader that stands at the last operation's result."""
        reply = self.connection.call(NFS_PROGRAM, 4, _COMPOUND, _request(minor, *operations), user)
        return _last_result(reply, len(operations))
