"""One HTTP request for a JSON reply, bounded in time and in size.

It connects to the host in the URL and to no other: there are no redirects and no proxies, so
credentials go nowhere else. Importing it loads `ssl` and `http`, so import it only when needed.
"""

import http.client
import io
import json
import socket
import ssl
import time
from collections.abc import Mapping
from concurrent import futures
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path
from typing import Any, NamedTuple, Optional
from urllib.parse import SplitResult, urlsplit

from guestinit import __version__
from guestinit.errors import GuestinitError
from guestinit.runtime import threads

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 32
MAX_RETRY_AFTER = 3600.0  # one mistaken header must not silence a source for good
_FRAMING = 2**20  # allowance for headers and chunk sizes
_TOO_LARGE = "the reply is larger than the limit of 16 MiB"


class WebError(GuestinitError):
    """No usable reply. `transient` says whether the same request may do better soon."""

    def __init__(
        self,
        message: str,
        transient: bool = False,
        status: Optional[int] = None,
        retry_after: Optional[float] = None,
        skew: Optional[float] = None,
    ) -> None:
        super().__init__(message)
        self.transient = transient
        self.status = status
        self.retry_after = retry_after
        self.skew = skew  # seconds by which our clock is ahead of the server's


class TooLargeError(WebError):
    """The reply passed MAX_BYTES."""


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


def split_url(url: str) -> SplitResult:
    """The parts of a service's base URL. Messages leave the URL out: it may hold a password."""
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        (parts.hostname or "").encode("idna")
    except ValueError:
        usable = False
    if not usable or not all("!" <= character <= "~" for character in url.strip()):
        raise WebError("the URL must look like https://HOST[:PORT] or http://HOST[:PORT]")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise WebError("the URL must not hold a user name, a password, a query or a fragment")
    return parts._replace(path=parts.path.rstrip("/"))


def request(
    method: str,
    url: str,
    path: str,
    *,
    timeout: float,
    headers: Optional[Mapping[str, str]] = None,
    body: object = None,
    ca_file: Optional[Path] = None,
) -> Any:
    """The decoded 2xx reply to `path` beneath `url`, within `timeout` seconds in all."""
    parts = split_url(url)
    deadline = time.monotonic() + timeout
    sent = {"Accept": "application/json", "User-Agent": f"guestinit/{__version__}"}
    sent.update(headers or {}, Host=parts.netloc, Connection="close")
    if body is not None:
        sent["Content-Type"] = "application/json"
    content = None if body is None else json.dumps(body).encode()
    try:
        with _connect(parts, ca_file, deadline) as peer:
            reply = _exchange(_Wire(peer, deadline), method, parts.path + path, sent, content)
    except ssl.SSLCertVerificationError as error:
        raise WebError(f"its TLS certificate is not trusted: {error.verify_message}") from None
    except ssl.SSLError as error:
        raise WebError(f"TLS failed: {error.reason or error}", transient=True) from None
    except (socket.timeout, futures.TimeoutError):
        raise WebError(f"no complete reply within {timeout:g} s", transient=True) from None
    except OSError as error:
        raise WebError(error.strerror or str(error), transient=True) from None
    except (http.client.HTTPException, ValueError, OverflowError):
        raise WebError("the reply is cut short or is not HTTP", transient=True) from None
    if not 200 <= reply.status < 300:
        raise _refusal(reply)
    return _decode(reply.body)


def retry_after(value: Optional[str], now: float) -> Optional[float]:
    """The delay in a Retry-After header, which holds seconds or a date."""
    value = (value or "").strip()
    if value.isascii() and value.replace(".", "", 1).isdigit():
        return min(float(value), MAX_RETRY_AFTER)
    when = _timestamp(value)
    return None if when is None else min(max(when - now, 0.0), MAX_RETRY_AFTER)


def _timestamp(date: Optional[str]) -> Optional[float]:
    try:
        fields = parsedate_tz(date or "")
        return float(mktime_tz(fields)) if fields else None
    except (ValueError, OverflowError, IndexError, UnboundLocalError):  # the last two: Python 3.9
        return None


def _refusal(reply: Reply) -> WebError:
    message = f"HTTP {reply.status}"
    if 300 <= reply.status < 400:
        message += f", a redirect to {reply.headers.get('Location', '?')}, which is not followed"
    else:
        try:
            document = _decode(reply.body)
            message += f" {document['code']}: {document['message']}"
        except (WebError, LookupError, TypeError):
            pass  # a proxy's error page says no more than its status
    # A date is measured against the server's clock, as ours may be wrong.
    their_time = _timestamp(reply.headers.get("Date"))
    return WebError(
        ascii(message[:300])[1:-1],
        transient=reply.status in (408, 420, 429) or reply.status >= 500,
        status=reply.status,
        retry_after=retry_after(reply.headers.get("Retry-After"), their_time or time.time()),
        skew=None if their_time is None else time.time() - their_time,
    )


def _decode(body: bytes) -> Any:
    too_deep = f"the reply is nested deeper than the limit of {MAX_DEPTH}"
    try:
        document = json.loads(body)
    except RecursionError:
        raise WebError(too_deep) from None
    except ValueError:
        raise WebError("the reply is not JSON") from None
    level = [document] if isinstance(document, (list, dict)) else []
    for _ in range(MAX_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in members for item in items if isinstance(item, (list, dict))]
    if level:
        raise WebError(too_deep)
    return document


def _remaining(deadline: float) -> float:
    left = deadline - time.monotonic()
    if left <= 0:
        raise socket.timeout
    return left


def _resolve(host: str, port: int, deadline: float) -> list[Any]:
    """getaddrinfo takes no deadline, so a name is looked up on a thread that we can leave."""
    try:
        return socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM, 0, socket.AI_NUMERICHOST)
    except socket.gaierror:
        answer = threads.submit(lambda: socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM))
    try:
        return answer.result(_remaining(deadline))
    except socket.gaierror as error:
        raise OSError(f"cannot look up {host}: {error.strerror}") from None


def _connect(parts: SplitResult, ca_file: Optional[Path], deadline: float) -> socket.socket:
    try:
        tls = ssl.create_default_context(cafile=ca_file) if parts.scheme == "https" else None
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise WebError(f"cannot read the CA file {ca_file}: {cause}") from None
    addresses = _resolve(parts.hostname or "", parts.port or (443 if tls else 80), deadline)
    while True:
        family, kind, _, _, address = addresses.pop(0)
        try:
            with socket.socket(family, kind) as peer:
                # Each address gets a share of the time, so a silent one cannot use it all.
                peer.settimeout(_remaining(deadline) / (len(addresses) + 1))
                peer.connect(address)
                peer.settimeout(_remaining(deadline))
                return tls.wrap_socket(peer, server_hostname=parts.hostname) if tls else peer.dup()
        except OSError:
            if not addresses:
                raise


class _Wire(io.RawIOBase):
    """A socket as http.client sees it, whose reads share one deadline and one size limit."""

    def __init__(self, peer: socket.socket, deadline: float) -> None:
        self._peer = peer
        self._deadline = deadline
        self._allowance = MAX_BYTES + _FRAMING

    def sendall(self, data: bytes) -> None:
        self._peer.settimeout(_remaining(self._deadline))
        self._peer.sendall(data)

    def makefile(self, mode: str) -> io.BufferedIOBase:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._peer.settimeout(_remaining(self._deadline))
        count = self._peer.recv_into(buffer)
        self._allowance -= count
        if self._allowance < 0:
            raise TooLargeError(_TOO_LARGE)
        return count

    def close(self) -> None:
        """http.client closes its socket before it reads the body; `request` closes the real one."""


def _exchange(
    wire: _Wire, method: str, target: str, headers: Mapping[str, str], content: Optional[bytes]
) -> Reply:
    connection = http.client.HTTPConnection("")
    connection.sock = wire
    connection.request(method, target, content, headers)
    with connection.getresponse() as response:
        body = bytearray()
        while len(body) + (response.length or 0) <= MAX_BYTES:
            piece = response.read(65536)
            if not piece:
                if response.length:
                    raise http.client.IncompleteRead(b"")
                return Reply(response.status, response.headers, bytes(body))
            body += piece
    raise TooLargeError(_TOO_LARGE)
