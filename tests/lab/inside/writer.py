"""A process that minds its data: `writer.py FILE PAUSE LOCK KIND`, until SIGTERM.

It holds FILE open and locked, writes numbered records with fsync in one of the `KINDS` of way, and
keeps unsynced bytes in FILE.unsynced. It prints a line for each event, with the time on the
monotonic clock. SIGUSR1 makes it release its lock, or take it again. Last of all it tries to change
the lock.
"""

import errno
import fcntl
import functools
import os
import signal
import sys
import time
import zlib

UNSYNCED = bytes(range(250)) * 400
BURST = 16384  # records, or 4 MiB


def record(number):
    body = b"%010d " % number * 22
    return b"%s%013d\n" % (body, zlib.crc32(body))


def report(event, detail=""):
    os.write(1, f"{event} {time.monotonic()} {detail}\n".encode())


def attempt(call, *arguments):
    try:
        call(*arguments)
    except OSError as error:
        report("error", f"{call.__name__}: {error}")
        return False
    return True


def put(file, data, place):
    if os.pwrite(file, data, place * len(data)) != len(data):
        raise OSError("short write")
    os.fsync(file)


def append(file, number):
    put(file, record(number), number)


def overwrite(file, number):
    put(file, record(number), 0)


def stream(file, number):
    """So much at a time that the server holds some of it uncommitted."""
    put(file, record(number) * BURST, number)


@functools.lru_cache
def database(file):
    import sqlite3

    path = os.readlink(f"/proc/self/fd/{file}") + ".db"
    connection = sqlite3.connect(path, timeout=600, isolation_level=None)
    connection.execute("create table records (number integer primary key, body)")
    return connection


def sqlite(file, number):
    """A transaction in FILE.db, with SQLite's own locks and rollback journal."""
    connection = database(file)
    try:
        connection.execute("insert into records values (?, ?)", (number, record(number)))
    except connection.Error as error:
        raise OSError(error) from None


KINDS = {kind.__name__: kind for kind in (append, overwrite, stream, sqlite)}


def change(file):
    try:
        for kind in (fcntl.LOCK_SH, fcntl.LOCK_EX):
            fcntl.lockf(file, kind | fcntl.LOCK_NB)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "changed"


def main(path, pause, lock, kind="append"):
    stopping, turns = [], []
    signal.signal(signal.SIGUSR1, lambda *_: turns.append(True))
    signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
    flags = os.O_RDWR | os.O_CREAT | os.O_TRUNC
    synced, unsynced = os.open(path, flags), os.open(path + ".unsynced", flags)
    if lock == "lock":
        fcntl.lockf(synced, fcntl.LOCK_EX)
    os.write(unsynced, UNSYNCED)

    number, is_locked = 0, lock == "lock"
    while not stopping:
        if turns:
            is_locked = turns.pop() and not is_locked
            attempt(fcntl.lockf, synced, fcntl.LOCK_EX if is_locked else fcntl.LOCK_UN)
            report("lock", "taken" if is_locked else "released")
        if attempt(KINDS[kind], synced, number):
            report("synced")
            number += 1
        time.sleep(float(pause))
    if is_locked:
        report("lock", change(synced))
    attempt(os.close, unsynced)
    attempt(os.close, synced)
    report("closed")


if __name__ == "__main__":
    main(*sys.argv[1:])
