"""The two ways to the host: a zone's Unix socket, and a VM's shared serial port."""

import contextlib
import fcntl
import os
import socket
import termios
import threading
import time
from collections.abc import Iterator
from concurrent import futures
from functools import partial

from guestinit.mdata.protocol import MetadataError
from guestinit.runtime import jobs

# POSIX locks belong to a process, and closing any descriptor of the port drops them. So this
# process has the port open at most once.
_port_open = threading.Lock()


@contextlib.contextmanager
def unix_socket(path: str, timeout: float) -> Iterator[int]:
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(timeout)
        sock.connect(path)
        sock.setblocking(False)
        yield sock.fileno()


@contextlib.contextmanager
def serial_port(path: str, timeout: float) -> Iterator[int]:
    """The port in raw mode, under the lock that mdata-get and cloud-init take."""
    busy = MetadataError(f"another program has held the port's lock for {timeout:g} s")
    deadline = time.monotonic() + timeout
    if not _port_open.acquire(timeout=timeout):
        raise busy
    locked: futures.Future[int] = futures.Future()
    done = threading.Event()
    jobs.submit(partial(_hold, path, locked, done))
    try:
        if not futures.wait([locked], max(0.05, deadline - time.monotonic())).done:
            raise busy
        port = locked.result()
        _make_raw(port)
        try:
            yield port
        except BaseException:
            # Closing a port waits for its unsent bytes, which a dead host never takes.
            with contextlib.suppress(termios.error):
                termios.tcflush(port, termios.TCOFLUSH)
            raise
    finally:
        done.set()


def _hold(path: str, locked: "futures.Future[int]", done: threading.Event) -> None:
    """Waits in the kernel's queue, since polling would never get a turn beside a busy client.

    That wait has no time limit, so it has a thread of its own that the caller can abandon.
    """
    try:
        port = os.open(path, os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
        try:
            fcntl.lockf(port, fcntl.LOCK_EX)
            locked.set_result(port)
            done.wait()
        finally:
            with contextlib.suppress(OSError):
                os.close(port)
    except OSError as error:
        locked.set_exception(error)
    finally:
        _port_open.release()


def _make_raw(port: int) -> None:
    """The mode is left so afterwards: with echo on, a late reply would go back as a request."""
    try:
        _, _, control, _, *speeds, characters = termios.tcgetattr(port)
        control &= ~(termios.CSIZE | termios.PARENB | termios.HUPCL)
        control |= termios.CS8 | termios.CREAD | termios.CLOCAL
        characters[termios.VMIN], characters[termios.VTIME] = 1, 0
        termios.tcsetattr(port, termios.TCSANOW, [0, 0, control, 0, *speeds, characters])
        termios.tcflush(port, termios.TCIFLUSH)
    except termios.error as error:
        raise MetadataError(f"it is not a working serial port: {error.args[-1]}") from None
