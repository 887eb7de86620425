"""The host's side of the SmartOS metadata protocol, with switches for faults.

It behaves as src/vm/lib/metadata/agent.js in smartos-live does, for reading only, and shares no
code with the client that it tests.
"""

import base64
import contextlib
import os
import re
import socket
import threading
import time
import zlib

FRAME = re.compile(rb"(\d+) ([0-9a-f]+) (([0-9a-f]+) (\S+) ?(.*))")


class MetadataHost:
    def __init__(self, values=None):
        self.values = dict(values or {})
        self.requests = []  # the key of every GET, answered or not

        self.silent = False  # hears everything and says nothing
        self.drip = 0  # seconds between pieces of a reply
        self.piece = 1  # bytes in each of those pieces
        self.failure = False  # answers every GET with FAILURE
        self.fail_after = None  # FAILURE once `requests` holds more than this many keys
        self.garbage = None  # bytes to send in place of the answer to a GET
        self.hang_up = False  # closes the connection in place of the answer to a GET
        self.v1_only = False

        self._closed = threading.Event()
        self._sockets = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def serve_unix(self, path):
        """Listens as for a zone. Like the real host, it replaces an old socket."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(os.fspath(path))
        listener.listen(128)
        self._start(self._accept, listener)

    def serve(self, sock):
        """Serves one connected socket, such as QEMU's end of a serial port, on a thread."""
        sock.settimeout(None)
        self._start(self._converse, sock)

    def close(self):
        self._closed.set()
        for sock in list(self._sockets):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def _start(self, work, sock):
        def run():
            with sock, contextlib.suppress(OSError):
                work(sock)
            self._sockets.discard(sock)

        self._sockets.add(sock)
        threading.Thread(target=run, daemon=True).start()

    def _accept(self, listener):
        while not self._closed.is_set():
            self.serve(listener.accept()[0])

    def _converse(self, sock):
        with sock.makefile("rb") as lines:
            for line in lines:
                reply = self._answer(line.strip()) if line.endswith(b"\n") else b""
                if not self.silent:
                    self._send(sock, reply)

    def _send(self, sock, reply):
        while self.drip and len(reply) > self.piece and not self._closed.is_set():
            sock.sendall(reply[: self.piece])
            reply = reply[self.piece :]
            time.sleep(self.drip)
        sock.sendall(reply)

    def _answer(self, line):
        command, _, argument = line.partition(b" ")
        if not command:
            return b"invalid command\n"
        if command == b"GET":
            return self._get(argument, v1_reply) if argument else b"invalid command\n"
        if command == b"NEGOTIATE" and argument == b"V2" and not self.v1_only:
            return b"V2_OK\n"
        if command == b"V2" and not self.v1_only:
            return self._answer_frame(argument)
        return b"FAILURE\n"

    def _answer_frame(self, frame):
        match = FRAME.fullmatch(frame)
        if not match:
            return b""
        length, checksum, body, request_id, command, payload = match.groups()
        if int(length) != len(body) or checksum != b"%08x" % zlib.crc32(body):
            return b""
        if command != b"GET":
            return v2_reply(request_id, b"FAILURE", b"Unknown command " + command)
        return self._get(base64.b64decode(payload), lambda *reply: v2_reply(request_id, *reply))

    def _get(self, key, reply):
        key = key.decode(errors="replace")
        self.requests.append(key)
        if self.hang_up:
            raise ConnectionAbortedError
        if self.garbage is not None:
            return self.garbage
        if self.failure or (self.fail_after is not None and len(self.requests) > self.fail_after):
            return reply(b"FAILURE", b"Unable to load metadata")
        value = self.values.get(key)
        if value is None:
            return reply(b"NOTFOUND", b"")
        return reply(b"SUCCESS", value if isinstance(value, bytes) else value.encode())


def v1_reply(code, value):
    if code != b"SUCCESS":
        return code + b"\n"
    return b"SUCCESS\n" + re.sub(rb"(?m)^\.", b"..", value) + b"\n.\n"


def v2_reply(request_id, code, value):
    body = b" ".join(filter(None, [request_id, code, base64.b64encode(value)]))
    return b"V2 %d %08x %s\n" % (len(body), zlib.crc32(body), body)
