"""What is made of replies that no sound server gives."""

import socket
import threading
import time
from contextlib import contextmanager

import dns.message
import dns.rcode
import dns.rrset
import pytest

from guestinit.sources.dns.query import Reply
from guestinit.sources.dns.query import ask as ask_server
from tests.sources.rig import PORTS, is_free

NAME = "nas.test."


@contextmanager
def answering(replies, port=0):
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind(("127.0.0.1", port))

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


def truncated(wire):
    return wire[:2] + bytes([wire[2] | 2]) + wire[3:]


STRAYS = {
    "another id": lambda query: answer(query, "192.0.2.66", shift=1),
    "another name": lambda query: answer(query, "192.0.2.66", name="other.test."),
    "another's, truncated": lambda query: truncated(answer(query, "192.0.2.66", shift=1)),
    "an echo": lambda query: query.to_wire(),
    **{
        f"cut at {length}": lambda query, length=length: answer(query, "192.0.2.66")[:length]
        for length in (0, 5, 12, 20, 30, 41)
    },
}


@pytest.mark.parametrize("stray", STRAYS.values(), ids=STRAYS)
def test_what_does_not_answer_the_query_is_ignored(stray):
    found = ask(lambda query: [stray(query), stray(query), answer(query, "192.0.2.10")])
    assert found == Reply(("192.0.2.10",), 45, name=NAME)
    assert ask(lambda query: [stray(query)], timeout=0.1) is None


@pytest.mark.parametrize("code", ["SERVFAIL", "REFUSED"])
def test_a_failure_that_leaves_out_the_question_is_still_a_failure(code):
    def replies(query):
        response = dns.message.make_response(query)
        response.set_rcode(dns.rcode.from_text(code))
        response.question.clear()
        yield response.to_wire()

    assert ask(replies).code == code


@pytest.mark.parametrize(("length", "found"), [(None, ("192.0.2.10",)), (1, None), (30, None)])
def test_a_truncated_answer_is_asked_for_again_over_tcp(length, found):
    def drip():
        with listener.accept()[0] as peer:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            wire = answer(dns.message.from_wire(peer.recv(512)[2:]), "192.0.2.10")
            for byte in (len(wire).to_bytes(2, "big") + wire)[:length]:
                peer.send(bytes([byte]))
                time.sleep(0.001)

    port = next(filter(is_free, PORTS))
    with (
        socket.create_server(("127.0.0.1", port)) as listener,
        answering(lambda query: [truncated(answer(query, "192.0.2.66"))], port) as server,
    ):
        threading.Thread(target=drip, daemon=True).start()
        reply = ask_server(server, NAME, "A", 60)
    assert (reply and reply.records) == found


def test_a_closed_port_is_no_answer():
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind(("127.0.0.1", 0))
        server = sock.getsockname()
    assert ask_server(server, NAME, "A", 0.3) is None
