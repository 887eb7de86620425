"""One HTTP request for a JSON reply, bounded in time and in size.

It connects to the host in the URL and to no other: there are no redirects and no proxies, so
credentials go nowhere else. Importing it loads `ssl` and `http`, so import it only when needed.
"""

import encodings.idna  # noqa: F401 (the child's lookup needs it, and may not import)
import http.client
import json
import socket
import ssl
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path
from typing import Any, Optional
from urllib.parse import urlsplit

from guestinit import __version__
from guestinit.errors import GuestinitError, HungError
from guestinit.runtime import child, nesting

MAX_BYTES = 16 * 2**20
MAX_RETRY_AFTER = 3600.0  # one mistaken header must not silence a source for good


class WebError(GuestinitError):
    """No usable reply. `transient` says whether the same request may do better soon."""

    status: Optional[int] = None
    retry_after: Optional[float] = None
    skew: Optional[float] = None  # seconds by which our clock is ahead of the server's

    def __init__(self, message: str, transient: bool = False) -> None:
        super().__init__(message)
        self.transient = transient


class TooLargeError(WebError):
    """The reply passed MAX_BYTES."""


def request(
    method: str,
    url: str,
    *,
    timeout: float,
    headers: Optional[Mapping[str, str]] = None,
    body: object = None,
    ca_file: Optional[Path] = None,
) -> Any:
    """The decoded 2xx reply. A child asks, since a lookup or a drip obeys no socket's timeout."""
    sent = {"Accept": "application/json", "User-Agent": f"guestinit/{__version__}"}
    sent.update(headers or {}, **({} if body is None else {"Content-Type": "application/json"}))
    content = None if body is None else json.dumps(body).encode()
    try:
        asked = (method, url, sent, content, ca_file, timeout)
        return _decode(child.call("the request", timeout, _exchange, *asked))
    except HungError:
        raise WebError(f"no complete reply within {timeout:g} s", transient=True) from None


def retry_after(value: Optional[str], now: float) -> Optional[float]:
    """The delay in a Retry-After header, which holds seconds or a date."""
    value = (value or "").strip()
    if value.isascii() and value.replace(".", "", 1).isdigit():
        return min(float(value), MAX_RETRY_AFTER)
    when = _timestamp(value)
    return None if when is None else min(max(when - now, 0.0), MAX_RETRY_AFTER)


def _exchange(
    method: str,
    url: str,
    headers: Mapping[str, str],
    content: Optional[bytes],
    ca_file: Optional[Path],
    timeout: float,
) -> bytes:
    scheme, host = urlsplit(url)[:2]
    share = timeout / 2  # for each of the host's addresses, so that a silent one cannot use it all
    connection = http.client.HTTPConnection(host, timeout=share)
    if scheme == "https":
        connection = http.client.HTTPSConnection(host, timeout=share, context=_tls(ca_file))
    try:
        connection.connect()
        connection.sock.settimeout(None)
        connection.request(method, url.partition(f"//{host}")[2], content, headers)
        response = connection.getresponse()
        body = response.read(MAX_BYTES + 1)
    except ssl.SSLCertVerificationError as error:
        raise WebError(f"its TLS certificate is not trusted: {error.verify_message}") from None
    except socket.timeout:
        raise WebError(f"no connection within {share:g} s", transient=True) from None
    except OSError as error:
        raise WebError(f"no reply from {host}: {error.strerror or error}", transient=True) from None
    except (http.client.HTTPException, ValueError, OverflowError):
        raise WebError("the reply is cut short or is not HTTP", transient=True) from None
    if len(body) + (response.length or 0) > MAX_BYTES:
        raise TooLargeError("the reply is larger than the limit of 16 MiB")
    if response.length:
        raise WebError("the reply is cut short", transient=True)
    if not 200 <= response.status < 300:
        raise _refusal(response, body)
    return body


def _tls(ca_file: Optional[Path]) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise WebError(f"cannot read the CA file {ca_file}: {cause}") from None


def _timestamp(date: Optional[str]) -> Optional[float]:
    try:
        fields = parsedate_tz(date or "")
        return float(mktime_tz(fields)) if fields else None
    except (ValueError, OverflowError, IndexError, UnboundLocalError):  # the last two: Python 3.9
        return None


def _refusal(response: http.client.HTTPResponse, body: bytes) -> WebError:
    status, headers = response.status, response.headers
    message = f"HTTP {status}"
    if 300 <= status < 400:
        message += f", a redirect to {headers.get('Location', '?')}, which is not followed"
    else:
        try:
            document = _decode(body)
            message += f" {document['code']}: {document['message']}"
        except (WebError, LookupError, TypeError):
            pass  # a proxy's error page says no more than its status
    error = WebError(ascii(message[:300])[1:-1], status in (408, 420, 429) or status >= 500)
    # A date is measured against the server's clock, as ours may be wrong.
    their_time = _timestamp(headers.get("Date"))
    error.status, error.skew = status, their_time and time.time() - their_time
    error.retry_after = retry_after(headers.get("Retry-After"), their_time or time.time())
    return error


def _decode(body: bytes) -> Any:
    try:
        if not nesting.is_too_deep(document := json.loads(body)):
            return document
    except RecursionError:
        pass
    except ValueError:
        raise WebError("the reply is not JSON") from None
    raise WebError(f"the reply is {nesting.TOO_DEEP}")
