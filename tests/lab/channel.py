"""The host's end of the channel to inside/listener.py. Any thread may call."""

import concurrent.futures
import contextlib
import itertools
import json
import threading

from tests.lab.waiting import LabError


class Channel:
    def __init__(self, sock):
        self.listening = False
        self._socket = sock
        self._socket.settimeout(60)
        self._ids = itertools.count()
        self._pending = {}
        self._sending = threading.Lock()
        threading.Thread(target=self._receive, daemon=True).start()

    def call(self, name, *arguments, timeout=60):
        number = next(self._ids)
        reply = self._pending[number] = concurrent.futures.Future()
        line = json.dumps({"id": number, "name": name, "arguments": arguments}) + "\n"
        try:
            with self._sending:
                self._socket.sendall(line.encode())
            return reply.result(timeout)
        except (OSError, concurrent.futures.TimeoutError) as error:
            raise LabError(f"no answer from the guest to {line[:300].strip()}") from error
        finally:
            self._pending.pop(number, None)

    def _receive(self):
        with self._socket:
            for line in self._lines():
                with contextlib.suppress(ValueError):
                    self._deliver(json.loads(line))
        self._fail_pending("the guest is gone")

    def _lines(self):
        rest = b""
        while True:
            try:
                data = self._socket.recv(1 << 20)
            except ConnectionError:
                return
            except OSError:  # the timeout is there for sending
                continue
            if not data:
                return
            *lines, rest = (rest + data).split(b"\n")
            yield from filter(None, lines)

    def _deliver(self, message):
        if message.get("booted"):
            self.listening = True
        elif reply := self._pending.pop(message["id"], None):
            if "error" in message:
                reply.set_exception(LabError(message["error"]))
            else:
                reply.set_result(message["value"])

    def _fail_pending(self, why):
        with contextlib.suppress(KeyError):
            while True:
                self._pending.popitem()[1].set_exception(LabError(why))
