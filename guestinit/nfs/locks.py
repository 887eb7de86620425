"""Calls to the services behind version 3 locks: the lock manager, and statd."""

import os
import random
from contextlib import closing
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from guestinit.model import ROOT_USER, User
from guestinit.nfs import portmapper
from guestinit.nfs.dialect import NULL
from guestinit.nfs.portmapper import LOCK_MANAGER, STATD, Program
from guestinit.nfs.rpc import Connection, UnavailableError
from guestinit.nfs.xdr import Reader, opaque, u32, u64
from guestinit.runtime.store import read_text

_STATD_FOLDERS = ("var/lib/nfs/sm", "var/lib/nfs/statd/sm")
_TEST, _CANCEL, _NOTIFY = 1, 3, 6
_GRANTED, _DENIED, _GRACE_PERIOD = 0, 1, 4
_TIMEOUT = 2


class Holder(Enum):
    NOBODY = auto()
    UNNAMED = auto()  # a rival, or anybody at all on Linux's server, which names no holder
    US = auto()  # or there is no telling


class Service(NamedTuple):
    address: str
    port: int
    program: Program

    def call(self, procedure: int = NULL, arguments: bytes = b"", user: User = ROOT_USER) -> Reader:
        with closing(Connection(self.address, self.port, _TIMEOUT)) as connection:
            return connection.call(*self.program, procedure, arguments, user)


def lock_manager(address: str) -> Service:
    return _find("lock manager", address, LOCK_MANAGER)


def statd(address: str) -> Service:
    return _find("statd", address, STATD)


def hears_statd(address: str) -> bool:
    """Linux's statd tells its lock manager of a restart over UDP alone, and answers us alike if it
    cannot. Ganesha may have UDP turned off."""
    with portmapper.at(address) as mapper:
        return bool(mapper.port_of(LOCK_MANAGER, udp=True))


def is_in_grace(manager: Service, root: bytes) -> bool:
    """Cancels a request that was never made: harmless, and refused during the grace period.

    Ganesha looks at the handle first, so it must be a real one.
    """
    reply = manager.call(_CANCEL, opaque(b"ask") + u32(0, 0) + _lock(root, 0))
    reply.opaque()
    return reply.u32() == _GRACE_PERIOD


def test(manager: Service, file: bytes, user: User, byte: int) -> Holder:
    """Who has a lock on that byte."""
    reply = manager.call(_TEST, opaque(b"ask") + u32(1) + _lock(file, byte), user)
    reply.opaque()
    if (status := reply.u32()) != _DENIED:
        return Holder.NOBODY if status == _GRANTED else Holder.US
    reply.take(8)  # whether it is exclusive, and the holder's number
    is_ours = reply.opaque().endswith(b"@" + os.fsencode(os.uname().nodename))
    return Holder.US if is_ours else Holder.UNNAMED


def announce_restart(monitor: Service, host: str) -> None:
    """Told of a server, a client's statd has its locks reclaimed. Told of a client, a server's
    statd has all its locks freed."""
    state = random.getrandbits(31) | 1  # any odd number but the last one will do
    monitor.call(_NOTIFY, opaque(host.encode()) + u32(state))
    monitor.call()  # it passes the news on after it replies, and before it takes another call


def monitored(system: Path) -> dict[str, str]:
    """From the first lock on, Linux's statd has a file for the server, under the name that its
    address had then, and knows it by no other."""
    records = (file for folder in _STATD_FOLDERS for file in (system / folder).glob("*"))
    return {word: record.name for record in records for word in read_text(record).split()}


def reclaim(system: Path, address: str) -> None:
    """Has the kernel ask again for its locks on the server that it believes to be there."""
    announce_restart(statd("127.0.0.1"), monitored(system).get(address, address))


def _lock(file: bytes, byte: int) -> bytes:
    """For an owner whose number the kernel, which counts from 0, has not given out."""
    owner = opaque(b"guestinit") + u32(0x7FFFFFFF)
    return opaque(b"guestinit") + opaque(file) + owner + u64(byte) + u64(1)


def _find(name: str, address: str, program: Program) -> Service:
    with portmapper.at(address) as mapper:
        if port := mapper.port_of(program):
            return Service(address, port, program)
    raise UnavailableError(f"no {name} is running on {address}")
