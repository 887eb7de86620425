"""One copy acts at a time. The others reach it through its control socket, if it is a daemon."""

import json
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any, Optional

from guestinit.errors import ConfigError, GuestinitError, UnconfirmedError
from guestinit.runtime.locks import Lock

_LOCK, _SOCKET = "lock", "control/sock"
_MOST_BYTES = 4096
_ERRORS = {"usage": ConfigError, "unconfirmed": UnconfirmedError}


def lock(run_dir: Path) -> Lock:
    return Lock(run_dir / _LOCK)


class Listener:
    """One line of JSON comes in, and one document goes out.

    It is root's alone by its folder's mode, since illumos may ignore a socket's own.
    """

    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / _SOCKET
        self._socket: Optional[socket.socket] = None
        self._bound: Optional[os.stat_result] = None

    def open(self) -> None:
        """Binds it, or binds it again if its file is gone. Only for the holder of the lock."""
        with suppress(OSError):
            if self._bound and os.path.samestat(self._bound, self._path.stat()):
                return
        self.close()
        listener = socket.socket(socket.AF_UNIX)
        try:
            self._path.parent.mkdir(exist_ok=True)
            self._path.parent.chmod(0o700)
            self._path.unlink(missing_ok=True)
            listener.bind(str(self._path))
            listener.listen(64)
            listener.setblocking(False)
            self._socket, self._bound = listener, self._path.stat()
        except OSError:
            listener.close()
            raise

    def descriptors(self) -> list[int]:
        return [self._socket.fileno()] if self._socket else []

    def accept(self) -> Optional[tuple[socket.socket, dict[str, Any]]]:
        if self._socket is None:
            return None
        try:
            client, _ = self._socket.accept()
        except OSError:
            return None
        try:
            client.settimeout(1)
            with client.makefile("rb") as stream:
                return client, {**json.loads(stream.readline(_MOST_BYTES))}
        except (OSError, ValueError, TypeError, RecursionError):
            client.close()
            return None

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = self._bound = None


def reply(client: socket.socket, answer: object) -> None:
    """`answer` is a document, or the GuestinitError for the caller to raise."""
    if isinstance(answer, GuestinitError):
        answer = {"error": str(answer), **{k: isinstance(answer, v) for k, v in _ERRORS.items()}}
    with client, suppress(OSError):
        client.sendall(json.dumps(answer).encode())


def ask(run_dir: Path, request: dict[str, Any], timeout: float) -> Optional[dict[str, Any]]:
    """The daemon's answer, or None if there is no daemon."""
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(timeout)
        try:
            client.connect(str(run_dir / _SOCKET))
            client.sendall(json.dumps(request).encode() + b"\n")
            with client.makefile("rb") as stream:
                answer: dict[str, Any] = json.load(stream)
        except socket.timeout:
            raise GuestinitError(f"the daemon did not answer in {timeout:g} s") from None
        except (OSError, ValueError):
            return None
    if "error" in answer:
        kind = next((kind for key, kind in _ERRORS.items() if answer.get(key)), GuestinitError)
        raise kind(answer["error"])
    return answer
