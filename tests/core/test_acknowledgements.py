"""Telling a host that is gone from one that is slow, on this kernel's own TCP."""

import ctypes
import socket
import struct
import time

import pytest

from guestinit.linux.stalls import Stalls
from guestinit.model import OVERDUE, Mount
from tests.lab.waiting import wait_until

SO_ATTACH_FILTER = 26
ELSEWHERE = "192.0.2.1"


def deafen(sock):
    """The kernel drops its packets before TCP sees them."""
    drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
    sock.setsockopt(
        socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(drop_all))
    )


@pytest.fixture
def ends():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.create_connection(listener.getsockname())
        with client, listener.accept()[0] as server:
            yield client, server


def mount(client, address="127.0.0.1"):
    port = client.getpeername()[1]
    return Mount("/mnt", "/data", address, "0:50", port=port, first_address="127.0.0.1")


@pytest.mark.parametrize("address", ["127.0.0.1", ELSEWHERE], ids=["plain", "redirected"])
def test_a_host_that_acknowledges_nothing_is_reported_once(tmp_path, ends, address):
    (client, server), stalls = ends, Stalls(tmp_path)
    mounts = [mount(client, address)]
    deafen(server)
    sent = time.monotonic()
    client.send(b"call")
    assert wait_until(lambda: stalls.unheard(mounts), every=0.02) == {address}
    assert time.monotonic() - sent > OVERDUE - 0.02  # the kernel's clock is coarse
    assert stalls.unheard(mounts) == set()


def test_so_is_one_that_ignores_a_new_connection_while_no_counter_moves(tmp_path):
    for name in ("net/rpc/nfs", "self/mountstats"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("unchanging")
    stalls = Stalls(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as client:
        mounts = [Mount("/mnt", "/data", "127.0.0.1", "0:50", port=listener.getsockname()[1])]

        def look():
            stalls.look()
            return stalls.unheard(mounts)

        assert not look() and not look()
        deafen(listener)
        client.setblocking(False)
        client.connect_ex(listener.getsockname())
        began = time.monotonic()
        stalls.expect_a_connection()
        assert wait_until(look, every=0.02) == {"127.0.0.1"}
        assert time.monotonic() - began > OVERDUE - 0.02


def test_one_that_only_never_replies_is_not(tmp_path, ends):
    client, stalls = ends[0], Stalls(tmp_path)
    client.send(b"call")
    for _ in range(6):
        assert stalls.unheard([mount(client)]) == set()
        time.sleep(OVERDUE / 2)
