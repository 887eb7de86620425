"""Probes over TLS, and what is made of a server that will not talk to them."""

import socket
import ssl
import threading
from contextlib import closing, contextmanager, suppress

import pytest

from guestinit.model import Identity, Mount, Options, Question, Security, Verdict, Witness
from guestinit.nfs import rpc, security, tickets, tls
from guestinit.nfs.candidate import Knowledge
from guestinit.nfs.server import Server
from guestinit.nfs.xdr import opaque, u32
from tests.standins.cloudapi import write_certificate

HOST = "127.0.0.1"


def reply(client, results=b"", verifier=b""):
    """To the next call. Returns that call."""
    call = client.recv(4096)
    record = call[4:8] + u32(1, 0, 0) + opaque(verifier) + u32(0) + results
    client.sendall(u32(1 << 31 | len(record)) + record)
    return call


@contextmanager
def peer(converse):
    with socket.create_server((HOST, 0)) as listener:

        def serve():
            with suppress(OSError), listener.accept()[0] as client:
                converse(client)

        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1]


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Makes a connection to a server that wants a certificate, and calls it."""
    theirs, ours = (write_certificate(tmp_path / name, HOST) for name in ("server", "client"))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*theirs)
    context.load_verify_locations(ours[0])
    context.verify_mode = ssl.CERT_REQUIRED
    monkeypatch.setattr(tls, "_CONFIGURATIONS", (tmp_path / "absent", tmp_path / "tlshd.conf"))

    def start(transport="mtls", host=HOST, offer=b"STARTTLS", **files):
        def converse(client):
            reply(client, verifier=offer)
            with context.wrap_socket(client, server_side=True) as secured:
                reply(secured), reply(secured, u32(7))

        files = {"truststore": theirs[0], "certificate": ours[0], "private_key": ours[1], **files}
        lines = (f"x509.{key}= {path}\n" for key, path in files.items() if path)
        (tmp_path / "tlshd.conf").write_text("[authenticate.client]\n" + "".join(lines))
        with peer(converse) as port, closing(rpc.Connection(HOST, port, 5)) as connection:
            caller = security.secure(connection, 4, Security("sys", transport, host))
            return caller.call(1, 1, 1).u32()

    return start


def test_a_probe_shows_tlshds_certificate_and_trusts_whom_that_does(start):
    assert start() == 7


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"host": "other.test"}, rpc.RejectedError, "certificate is not trusted"),
        ({"truststore": None}, rpc.RejectedError, "certificate is not trusted"),
        ({"offer": b""}, rpc.RejectedError, "no TLS connection"),
        ({"transport": "tls"}, rpc.RejectedError, "no TLS connection"),
        ({"private_key": None}, rpc.CredentialsError, "gives clients no 'x509.private_key'"),
        ({"truststore": "/absent"}, rpc.CredentialsError, "is unusable"),
    ],
)
def test_a_handshake_that_fails_says_whose_fault_it_is(start, change, error, words):
    with pytest.raises(error, match=words):
        start(**change)


@pytest.mark.parametrize(
    ("flavour", "address", "detail"),
    [
        ("krb5p", HOST, "there is no keytab to read at /absent"),
        ("sys", "192.0.2.1", "it exports that path with another `sec` or `xprtsec`"),
    ],
    ids=["a Kerberos mount's own server", "another address of a plain mount's"],
)
def test_a_version_3_root_that_anybody_may_see_proves_nothing(
    monkeypatch, flavour, address, detail
):
    def converse(client):
        while True:
            is_getattr = client.recv(28, socket.MSG_PEEK)[24:] == u32(1)
            reply(client, u32(0, 2) + bytes(48) + u32(0, 2) + bytes(24) if is_getattr else u32(13))

    monkeypatch.setattr(tickets, "keytab", lambda: "/absent")
    kernel = Identity(3, (0, 0), Witness(b"\1\0\6\0" + bytes(range(16)), 2))
    mount = Mount("/mnt", "/data", address, "0:40", options=Options(security=Security(flavour)))
    with peer(converse) as port, closing(Server(HOST, port)) as server:
        question = Question(HOST, port, "data", "/data", (3,), mount)
        finding = server.answer(question, Knowledge(evidence=lambda: kernel), 5)
    assert (finding.verdict, finding.needs_credentials) == (Verdict.UNPROVEN, True)
    assert finding.detail == detail
