"""A process that minds its data: `writer.py FILE PAUSE LOCK`, until SIGTERM.

It holds FILE open and locked, appends numbered records with fsync, and keeps unsynced bytes in
FILE.unsynced. It prints a line for each event, with the time on the monotonic clock. SIGUSR1 makes
it release its lock, or take it again. Last of all it tries to change the lock.
"""

import errno
import fcntl
import os
import signal
import sys
import time
import zlib

UNSYNCED = bytes(range(250)) * 400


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


def append(file, number):
    data = record(number)
    if os.pwrite(file, data, number * len(data)) != len(data):
        raise OSError("short write")
    os.fsync(file)


def change(file):
    try:
        for kind in (fcntl.LOCK_SH, fcntl.LOCK_EX):
            fcntl.lockf(file, kind | fcntl.LOCK_NB)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "changed"


def main(path, pause, lock):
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
        if attempt(append, synced, number):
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
