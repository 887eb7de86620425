"""What servers are asked about locks, and what is made of their replies."""

import itertools
import socket

import pytest

from guestinit.model import Mount
from guestinit.nfs import locks, lockstate, portmapper
from guestinit.nfs.lockstate import Run
from guestinit.nfs.xdr import Reader, opaque, u32, u64

PUTFH, SETCLIENTID, EXCHANGE_ID = 22, 35, 42
DENIED = u32(10010, 0, 2, PUTFH, 0, 13, 10010) + u64(9) + u64(1) + u32(2) + bytes(8)


class Version4Server:
    def __init__(self, minor_versions=(0, 1), lock_test=b""):
        self.minor_versions, self.lock_test = minor_versions, lock_test
        self.clients = itertools.count()

    def call(self, _program, _version, _procedure, arguments, _user):
        request = Reader(arguments)
        _, minor, _, operation = (request.u32() for _ in range(4))
        if minor not in self.minor_versions:
            return Reader(u32(10021, 0, 0))
        if operation == PUTFH:
            return Reader(self.lock_test)
        client = b"boot" + u32(next(self.clients))
        results = {
            SETCLIENTID: client + b"verifier",
            EXCHANGE_ID: client + u32(1, 0, 0) + u64(0) + opaque(b"owner") + opaque(b"scope"),
        }
        return Reader(u32(0, 0, 1, operation, 0) + results.get(operation, b""))

    def close(self):
        pass


class Portmapper(portmapper.Portmapper):
    address = "192.0.2.1"

    def __init__(self, protocols):
        self.registered = {u32(100021, 4, protocol, 0) for protocol in protocols}

    def call(self, _program, _version, _procedure, arguments):
        return Reader(u32(4045 if arguments in self.registered else 0))

    def close(self):
        pass


@pytest.mark.parametrize("has_udp", [True, False])
def test_statd_cannot_reach_a_lock_manager_that_takes_only_tcp(monkeypatch, has_udp):
    protocols = [socket.IPPROTO_TCP, *[socket.IPPROTO_UDP] * has_udp]
    monkeypatch.setattr(portmapper, "Portmapper", lambda *_: Portmapper(protocols))
    assert locks.lock_manager(Portmapper.address).port == 4045
    assert locks.hears_statd(Portmapper.address) is has_udp


@pytest.mark.parametrize(("minors", "scope"), [((0, 1), b"scope"), ((1,), b"scope"), ((0,), b"")])
def test_a_run_is_known_by_the_half_that_two_client_ids_share(monkeypatch, minors, scope):
    monkeypatch.setattr(lockstate, "Connection", lambda *_: Version4Server(minors))
    assert lockstate.meet("192.0.2.1", 2049) == Run(scope, b"boot")


@pytest.mark.parametrize(
    ("reply", "is_kept"),
    [
        (DENIED + opaque(b"lock id:" + u32(47) + bytes(8)), True),
        (DENIED + opaque(b"lock id:" + u32(48) + bytes(8)), False),
        (u32(10013), True),
        (u32(0), False),
    ],
    ids=["ours", "another mount's", "in its grace period", "nobody's"],
)
def test_a_lock_is_ours_if_its_owner_names_the_mounts_device(monkeypatch, reply, is_kept):
    monkeypatch.setattr(lockstate, "Connection", lambda *_: Version4Server(lock_test=reply))
    mount = Mount("/mnt", "/data", "192.0.2.1", "0:47")
    assert lockstate.keeps_lock(mount, b"file", (0, 0), 9) is is_kept
