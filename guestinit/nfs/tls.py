"""RPC over TLS (RFC 9289), with the certificates that tlshd uses for the kernel."""

import ssl
from functools import partial

from guestinit.linux import nfsmount
from guestinit.model import Security
from guestinit.nfs.dialect import NFS_PROGRAM, NULL
from guestinit.nfs.rpc import (
    NO_AUTH,
    Connection,
    CredentialsError,
    RefusedError,
    RejectedError,
    SilentError,
    decode_reply,
    verifier,
)
from guestinit.nfs.xdr import u32
from guestinit.runtime.store import read_text

_AUTH_TLS = u32(7, 0) + NO_AUTH
_PARTIAL_CHAIN = 0x80000  # which Python 3.9 has no name for
_CONFIGURATIONS = ("/etc/tlshd/config", "/etc/tlshd.conf")


def start(connection: Connection, version: int, security: Security) -> None:
    ((xid, record),) = connection.exchange((NFS_PROGRAM, version, NULL), [lambda _: _AUTH_TLS])
    context = _context(security.transport)
    try:
        decode_reply(xid, record)
        if verifier(record) != b"STARTTLS":
            raise RefusedError("it does not offer TLS")
        connection.wrap(partial(context.wrap_socket, server_hostname=security.host))
        connection.call(NFS_PROGRAM, version, NULL)  # only now would it refuse our certificate
    except ssl.SSLCertVerificationError as error:
        raise RejectedError(f"its certificate is not trusted: {error.verify_message}") from None
    except (OSError, RefusedError, SilentError):
        raise RejectedError("it makes no TLS connection with this guest") from None


def _context(transport: str) -> ssl.SSLContext:
    settings = nfsmount.parse(next(filter(None, map(read_text, _CONFIGURATIONS)), ""))
    files = settings.get(("authenticate", ".client"), {})
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_flags |= _PARTIAL_CHAIN  # as in GnuTLS, any certificate can be an anchor
    context.set_alpn_protocols(["sunrpc"])
    try:
        if "x509.truststore" in files:
            context.load_verify_locations(files["x509.truststore"])
        else:
            context.load_default_certs()
        if "x509.crl" in files:
            context.load_verify_locations(files["x509.crl"])
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_LEAF
        if transport == "mtls":  # with no password, OpenSSL would wait for a terminal
            context.load_cert_chain(files["x509.certificate"], files["x509.private_key"], "")
    except KeyError as error:
        raise CredentialsError(f"tlshd's configuration gives clients no {error}") from None
    except OSError as error:
        raise CredentialsError(f"a file in tlshd's configuration is unusable: {error}") from None
    return context
