"""What is made of replies that no sound server gives."""

import socket
import threading
from contextlib import contextmanager

import dns.message
import dns.rcode
import dns.rrset
import pytest

from guestinit.sources.dns.query import Reply
from guestinit.sources.dns.query import ask as ask_server

NAME = "nas.test."


@contextmanager
def answering(replies):
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind(("127.0.0.1", 0))

        def serve():
            packet, client = sock.recvfrom(512)
            for reply in replies(dns.message.from_wire(packet)):
                sock.sendto(reply, client)

        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        yield sock.getsockname()
        thread.join(60)


def answer(query, address, name=NAME, shift=0):
    asked = dns.message.make_query(name, "A")
    asked.id = (query.id + shift) % 65536
    response = dns.message.make_response(asked)
    response.answer.append(dns.rrset.from_text(name, 45, "IN", "A", address))
    return response.to_wire()


def ask(replies, timeout=60):
    with answering(replies) as server:
        return ask_server(server, NAME, "A", timeout)


def test_an_answer_lasts_for_its_ttl():
    assert ask(lambda query: [answer(query, "192.0.2.10")]) == Reply(("192.0.2.10",), 45, name=NAME)


@pytest.mark.parametrize(("ttl", "minimum"), [(7, 50), (50, 7)])
def test_a_denial_lasts_as_long_as_its_zone_says(ttl, minimum):
    def replies(query):
        response = dns.message.make_response(query)
        response.set_rcode(dns.rcode.NXDOMAIN)
        soa = f"ns.test. admin.test. 1 1 1 1 {minimum}"
        response.authority.append(dns.rrset.from_text("test.", ttl, "IN", "SOA", soa))
        yield response.to_wire()

    assert ask(replies) == Reply((), 7, "NXDOMAIN", NAME)


@pytest.mark.parametrize("length", [12, 20, 30, 41])
def test_a_reply_that_is_cut_short_gives_no_address(length):
    found = ask(lambda query: [answer(query, "192.0.2.10")[:length]], timeout=0.3)
    assert found is None or (found.records, found.code) == ((), "SERVFAIL")


def test_a_reply_to_another_query_gives_no_address():
    for stray in ({"shift": 1}, {"name": "other.test."}):
        found = ask(lambda query, stray=stray: [answer(query, "192.0.2.66", **stray)], timeout=0.3)
        assert found is None or (found.records, found.code) == ((), "SERVFAIL")


def test_a_closed_port_is_no_answer():
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind(("127.0.0.1", 0))
        server = sock.getsockname()
    assert ask_server(server, NAME, "A", 0.3) is None
