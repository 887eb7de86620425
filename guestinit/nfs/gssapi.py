"""The system's own Kerberos library, which rpc.gssd uses too (RFC 2744)."""

import ctypes
import weakref
from ctypes import POINTER, byref, c_char_p, c_size_t, c_uint32, c_void_p
from functools import cache
from typing import Optional

from guestinit.errors import GuestinitError

_INITIATE, _MUTUAL = 1, 2
_MAJOR, _MINOR = 1, 2


class GssError(GuestinitError):
    """In the library's words."""


class _Buffer(ctypes.Structure):
    _fields_ = (("length", c_size_t), ("value", POINTER(ctypes.c_char)))


class _Store(ctypes.Structure):
    _fields_ = (("count", c_uint32), ("pairs", POINTER(c_char_p)))


@cache
def library() -> Optional[ctypes.PyDLL]:
    """Its calls keep the interpreter's lock, so no child is forked with one of its own held."""
    try:
        return ctypes.PyDLL("libgssapi_krb5.so.2")
    except OSError:
        return None


def _call(function: str, *arguments: object) -> None:
    minor = c_uint32()
    major = getattr(library(), f"gss_{function}")(byref(minor), *arguments)
    if major >> 16:
        code = (minor, _MINOR) if minor.value else (major, _MAJOR)
        words = _output("display_status", *code, None, byref(c_uint32()))
        raise GssError(words.decode(errors="replace"))


def _input(data: bytes) -> object:
    return byref(_Buffer(len(data), ctypes.create_string_buffer(data)))


def _take(buffer: _Buffer) -> bytes:
    data = ctypes.string_at(buffer.value, buffer.length)
    _call("release_buffer", byref(buffer))
    return data


def _output(function: str, *arguments: object, after: tuple[object, ...] = ()) -> bytes:
    _call(function, *arguments, byref(buffer := _Buffer()), *after)
    return _take(buffer)


def _handle(function: str, *arguments: object, after: tuple[object, ...] = ()) -> c_void_p:
    _call(function, *arguments, byref(handle := c_void_p()), *after)
    return handle


def _constant(symbol: str) -> c_void_p:
    loaded = library()
    assert loaded
    return c_void_p.in_dll(loaded, symbol)


def _name(text: str, kind: str) -> c_void_p:
    return _handle("import_name", _input(text.encode()), _constant(kind))


def log_in(principal: Optional[str], keytab: str) -> bytes:
    """Tickets for this principal, or the keytab's first. For a child: it waits for the KDC."""
    name = _name(principal, "GSS_KRB5_NT_PRINCIPAL_NAME") if principal else None
    pairs = (c_char_p * 4)(b"client_keytab", keytab.encode(), b"ccache", b"MEMORY:guestinit")
    wanted = name, 0, _constant("gss_mech_set_krb5"), _INITIATE, byref(_Store(2, pairs))
    lifetime = byref(c_uint32())  # to ask for it fetches the first ticket
    return _output("export_cred", _handle("acquire_cred_from", *wanted, after=(None, lifetime)))


class Handshake:
    """For a child, since it waits for DNS and the KDC, and frees nothing."""

    def __init__(self, tickets: bytes, service: str) -> None:
        self._tickets = _handle("import_cred", _input(tickets))
        self._service = _name(service, "GSS_C_NT_HOSTBASED_SERVICE")
        self._context = c_void_p()

    def step(self, token: bytes = b"") -> bytes:
        """The next token for the server, if there is one."""
        ours = self._tickets, byref(self._context), self._service, _constant("gss_mech_krb5")
        terms = _MUTUAL, 0, None, _input(token), None
        return _output("init_sec_context", *ours, *terms, after=(None, None))

    def tickets(self) -> bytes:
        """With the one for this service."""
        return _output("export_cred", self._tickets)

    def context(self) -> bytes:
        return _output("export_sec_context", byref(self._context))


class Context:
    """What a handshake has left. Nothing here waits."""

    def __init__(self, exported: bytes) -> None:
        self._handle = _handle("import_sec_context", _input(exported))
        weakref.finalize(self, _call, "delete_sec_context", byref(self._handle), None)

    def sign(self, data: bytes) -> bytes:
        return _output("get_mic", self._handle, 0, _input(data))

    def verify(self, data: bytes, signature: bytes) -> None:
        _call("verify_mic", self._handle, _input(data), _input(signature), None)

    def wrap(self, data: bytes) -> bytes:
        return _output("wrap", self._handle, 1, 0, _input(data), None)

    def unwrap(self, data: bytes) -> bytes:
        return _output("unwrap", self._handle, _input(data), after=(None, None))
