"""Lets workers and signal handlers wake the main loop."""

import contextlib
import socket


class Waker:
    def __init__(self) -> None:
        self.reader, self.writer = socket.socketpair()
        self.reader.setblocking(False)
        self.writer.setblocking(False)

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # if it is full, the loop is awake already
            self.writer.send(b"!")

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self.reader.recv(65536)
