"""Addresses that mounts use. A TCP connection to port 2049 stands for a mount."""

import errno
import socket
import struct

import pytest

from guestinit.addresses.linux import backend
from guestinit.linux import sockets
from tests.addresses.namespaces import actions, listed, states

ON_ANOTHER_SUBNET = pytest.mark.parametrize(
    ("floating", "server", "router", "primary"),
    [
        ("198.51.100.7/24", "198.51.100.9/24", "192.0.2.9/24", "192.0.2.50"),
        ("2001:db8:1::7/64", "2001:db8:1::9/64", "2001:db8::9/64", "2001:db8::50"),
    ],
    ids=["IPv4", "IPv6"],
)


def bare(address):
    return address.partition("/")[0]


def mount(guest, server, source=None):
    connection = guest.connect(server, 2049, source)
    return connection, connection.recv(64).decode()


def is_open(connection):
    return connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == 0


@pytest.fixture(autouse=True)
def impatient(switch, monkeypatch):
    monkeypatch.setattr(backend, "_CONNECT_TIME", 0.5)


@ON_ANOTHER_SUBNET
def test_an_address_stays_until_its_mount_has_another_way(
    switch, guest, floating, server, router, primary
):
    nfs, servers = switch.host(server, router), [bare(server)]
    nfs.serve(2049)
    guest.reconcile(listed(floating))
    connection, source = mount(guest, bare(server))
    assert source == bare(floating)
    attached = guest.snapshot()

    assert guest.preview("", servers=servers).leaving == {bare(server)}
    outcome = guest.reconcile("", servers=servers)
    assert states(outcome) == {floating: "detaching"}
    assert f"no other way to {bare(server)}" in outcome.statuses[0]["reason"]
    assert (outcome.leaving, outcome.actions) == ({bare(server)}, ())
    assert outcome.retry
    assert guest.snapshot() == attached

    # A default route is not a way if its gateway leads nowhere.
    guest.ip(f"route add default via {bare(router)}9")
    routed = guest.snapshot()
    assert guest.reconcile("", servers=servers).leaving == {bare(server)}
    assert guest.snapshot() == routed
    assert is_open(connection)

    guest.ip(f"route replace default via {bare(router)}")
    outcome = guest.reconcile("", servers=servers)
    assert (actions(outcome), outcome.leaving) == ([("detach", floating)], set())
    with pytest.raises(ConnectionAbortedError):
        connection.recv(64)
    assert mount(guest, bare(server))[1] == primary
    assert not any("proto 103" in line for line in guest.snapshot())


def test_an_idle_mount_with_no_connection_holds_the_address_until_it_is_unmounted(guest):
    guest.reconcile(listed("198.51.100.7/24", "203.0.113.7/24"))
    outcome = guest.reconcile("", servers=["198.51.100.9", "nfs.example.test"])
    assert states(outcome) == {"198.51.100.7/24": "detaching"}
    assert actions(outcome) == [("detach", "203.0.113.7/24")]
    assert states(guest.reconcile(listed("198.51.100.7/24"))) == {"198.51.100.7/24": "attached"}
    assert actions(guest.reconcile("")) == [("detach", "198.51.100.7/24")]


def test_an_address_that_arrives_in_the_same_pass_is_another_way(switch, guest):
    switch.host("198.51.100.9/24").serve(2049)
    guest.reconcile(listed("198.51.100.7/24"))
    connection, _ = mount(guest, "198.51.100.9")
    outcome = guest.reconcile(listed("198.51.100.8/24"), servers=["198.51.100.9"])
    assert actions(outcome) == [("attach", "198.51.100.8/24"), ("detach", "198.51.100.7/24")]
    assert not is_open(connection)
    assert mount(guest, "198.51.100.9")[1] == "198.51.100.8"


def test_only_the_connections_from_the_leaving_address_are_ended(guest, peer):
    peer.serve(2049)
    guest.reconcile(listed("192.0.2.77/24"))
    leaving, _ = mount(guest, "192.0.2.1", source="192.0.2.77")
    staying, _ = mount(guest, "192.0.2.1")
    assert guest.reconcile("", servers=["192.0.2.1"]).statuses == ()
    assert (is_open(leaving), is_open(staying)) == (False, True)


def test_a_way_that_failed_is_not_tried_at_every_wake_up(guest, monkeypatch):
    guest.reconcile(listed("198.51.100.7/24"))
    guest.ip("route add default via 192.0.2.99")
    monkeypatch.setattr(backend, "_DOUBT", 600)
    guest.reconcile("", servers=["198.51.100.9"])
    monkeypatch.setattr(backend.child, "run", lambda *_: pytest.fail("it changed something"))
    assert guest.reconcile("", servers=["198.51.100.9"]).leaving == {"198.51.100.9"}


def test_the_address_stays_on_a_kernel_that_cannot_end_the_connection(guest, peer, monkeypatch):
    def refuse(_):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    peer.serve(2049)
    guest.reconcile(listed("192.0.2.77/24"))
    connection, _ = mount(guest, "192.0.2.1", source="192.0.2.77")
    monkeypatch.setattr(sockets, "destroy", refuse)
    assert states(guest.reconcile("", servers=["192.0.2.1"])) == {"192.0.2.77/24": "detaching"}
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()
    assert guest.reconcile("", servers=["192.0.2.1"]).statuses == ()


def test_the_address_of_a_mounts_server_is_not_attached(guest):
    outcome = guest.reconcile(listed("198.51.100.9/24"), servers=["198.51.100.9"])
    assert "a mounted volume's server" in outcome.statuses[0]["reason"]
    assert "198.51.100.9/24" not in guest.addresses()
