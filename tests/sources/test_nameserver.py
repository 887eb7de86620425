"""What is made of replies that no sound server gives."""

import socket
import threading
from contextlib import contextmanager

import dns.message
import dns.rcode
import dns.rrset
import pytest
from hypothesis import given
from hypothesis import strategies as st

from guestinit.sources.dns import nameserver
from guestinit.sources.dns.nameserver import Reply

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


def ask(replies):
    with answering(replies) as server:
        return nameserver.ask(server, NAME, "A", 60)


def test_a_reply_to_another_query_is_passed_over():
    def replies(query):
        yield answer(query, "192.0.2.66", shift=1)
        yield answer(query, "192.0.2.66", name="other.test.")
        yield answer(query, "192.0.2.10")

    assert ask(replies) == Reply("NOERROR", ("192.0.2.10",), 45)


@pytest.mark.parametrize(("ttl", "minimum"), [(7, 50), (50, 7)])
def test_a_denial_lasts_as_long_as_its_zone_says(ttl, minimum):
    def replies(query):
        response = dns.message.make_response(query)
        response.set_rcode(dns.rcode.NXDOMAIN)
        soa = f"ns.test. admin.test. 1 1 1 1 {minimum}"
        response.authority.append(dns.rrset.from_text("test.", ttl, "IN", "SOA", soa))
        yield response.to_wire()

    assert ask(replies) == Reply("NXDOMAIN", ttl=7)


@given(st.integers(12, 41))
def test_a_reply_that_is_cut_short_gives_no_address(length):
    assert ask(lambda query: [answer(query, "192.0.2.10")[:length]]) == nameserver.UNUSABLE


def test_a_closed_port_is_no_answer():
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind(("127.0.0.1", 0))
        server = sock.getsockname()
    assert nameserver.ask(server, NAME, "A", 1) is None
