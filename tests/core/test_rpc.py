"""Whatever comes back from an address, asking it ends in a finding."""

import fcntl
import socket
import threading
from contextlib import closing, contextmanager, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guestinit.errors import GuestinitError
from guestinit.model import ClientId, Offer, Question, Verdict, Witness
from guestinit.nfs import rpc
from guestinit.nfs.candidate import Knowledge
from guestinit.nfs.export import Export
from guestinit.nfs.server import Server
from guestinit.nfs.v3 import Version3
from guestinit.nfs.v4 import Version4
from guestinit.nfs.xdr import Reader, opaque, u32
from tests.standins import illumos

# Mostly zeros and small numbers, which get a reply past its status and length fields.
words = st.sampled_from([0, 0, 0, 0, 1, 2, 8, 53, 70, 10021, 0xFFFFFFFF]) | st.integers(
    0, 2**32 - 1
)
replies = st.lists(words, max_size=40).map(lambda numbers: u32(*numbers)) | st.binary(max_size=64)


class Scripted:
    is_one_user = True

    def __init__(self, script):
        self.script = iter(script)

    def call(self, *_):
        return Reader(next(self.script, b""))

    def calls(self, _program, _version, _procedure, arguments):
        return [self.call() for _ in arguments]


@given(replies)
def test_any_reply_header_is_read_or_refused(record):
    with suppress(GuestinitError):
        assert isinstance(rpc.decode_reply(1, u32(1, 1) + record), Reader)


@given(st.sampled_from([Version3, Version4]), st.lists(replies, max_size=8))
def test_any_results_are_read_or_refused(dialect, script):
    for ask in (
        lambda d: Export(d, "/data", Witness(b"root", 2)).survey(),
        lambda d: d.names(b""),
        lambda d: d.lookup(b"", b""),
        lambda d: d.owner(b""),
        lambda d: d.attributes_of([b"one", b"two"], times=True),
        lambda d: d.listing(b"", bytes(16)),
        lambda d: d.rights(b"", (0, 0)),
        lambda d: d.write_verifier(b"", (0, 0)),
        lambda d: d.knows(ClientId(0, b"", b"", b"")),
        lambda d: d.knows(ClientId(1, b"", b"", b"")),
    ):
        with suppress(GuestinitError):
            assert ask(dialect(Scripted(script))) is not None


@given(st.binary(max_size=70))
def test_opaque_data_survives_its_padding(data):
    reader = Reader(opaque(data) + u32(7))
    assert (reader.opaque(), reader.u32()) == (data, 7)


@contextmanager
def peer(respond):
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def serve():
            with suppress(OSError), listener.accept()[0] as client:
                respond(client, client.recv(4096)[4:8])

        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1]


@pytest.mark.parametrize("why", [1, 5], ids=["bad credentials", "too weak"])
def test_a_server_that_denies_our_credentials_is_left_for_the_kernel_to_try(why):
    def deny(client, xid):
        client.sendall(u32(1 << 31 | 20) + xid + u32(1, 1, 1, why))

    with peer(deny) as port, closing(Server("127.0.0.1", port)) as server:
        finding = server.answer(Question("127.0.0.1", port, "data", "/data", (4,)), Knowledge(), 5)
    assert (finding.verdict, finding.offer) == (Verdict.UNPROVEN, Offer(4, is_checked=False))


def test_replies_may_come_in_any_order():
    def backwards(client, first):
        for number in (2, 0, 1):
            xid = int.from_bytes(first, "big") + number
            client.sendall(u32(1 << 31 | 28, xid, 1, 0, 0, 0, 0, number))

    with peer(backwards) as port, closing(rpc.Connection("127.0.0.1", port, 5)) as connection:
        assert [reply.u32() for reply in connection.calls(1, 1, 1, [b""] * 3)] == [0, 1, 2]


def drip(client, _):
    for _ in range(200_000):
        client.sendall(u32(0))  # an empty fragment that is never the last


@pytest.mark.parametrize(
    ("respond", "verdict", "detail"),
    [
        (lambda c, xid: c.sendall(b"HTTP/1.1 400 Bad Request\r\n"), "silent", "too large"),
        (lambda c, xid: c.sendall(u32(1 << 31 | 8, 0, 1)), "silent", "does not belong"),
        (lambda c, xid: c.sendall(u32(1 << 31 | 4) + xid), "silent", "cut short"),
        (lambda c, xid: None, "silent", "closed"),
        (lambda c, xid: c.recv(1), "silent", "does not answer"),
        (drip, "silent", "does not answer"),
        (
            lambda c, xid: c.sendall(u32(1 << 31 | 24) + xid + u32(1, 0, 0, 0, 2)),
            "refused",
            "version",
        ),
    ],
)
def test_a_peer_that_is_no_nfs_server(monkeypatch, respond, verdict, detail):
    if detail == "does not answer":
        monkeypatch.setattr(rpc, "REPLY_TIMEOUT", 0.1)
    with peer(respond) as port, closing(Server("127.0.0.1", port)) as server:
        finding = server.answer(Question("127.0.0.1", port, "data", "/data", (4,)), Knowledge(), 5)
    assert (finding.verdict, finding.offer) == (Verdict(verdict), None)
    assert detail in finding.detail


@pytest.mark.parametrize("brand", ["lx", "smartos"])
def test_in_a_zone_a_slow_server_gets_its_time_to_reply(monkeypatch, brand):
    def reply_once_asked_again(server):
        with server.accept()[0] as client, server.accept()[0]:
            client.sendall(u32(1 << 31 | 28) + client.recv(99)[4:8] + u32(1, 0, 0, 0, 0, 7))

    monkeypatch.setattr(fcntl, "ioctl", illumos.ioctl_of(brand))
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=reply_once_asked_again, args=[server], daemon=True).start()
        with closing(rpc.Connection(*server.getsockname(), 0.2)) as connection:
            assert connection.call(1, 1, 0).u32() == 7


def test_in_a_zone_a_host_that_takes_no_new_connection_is_silent(monkeypatch):
    monkeypatch.setattr(fcntl, "ioctl", illumos.ioctl_of("lx"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        connection = rpc.Connection(*server.getsockname(), 0.05)
        monkeypatch.setattr(rpc, "REPLY_TIMEOUT", 0.3)
        with pytest.raises(rpc.SilentError, match="does not answer"):
            connection.call(1, 1, 0)
        kept, _ = server.accept()
    with kept, pytest.raises(rpc.SilentError, match="nothing serves"):
        connection.call(1, 1, 0)
