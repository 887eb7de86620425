import contextlib
import itertools
import socket
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guestinit.inputs import endpoints
from guestinit.inputs.text import InputError
from guestinit.runtime import web

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


@contextlib.contextmanager
def server(start, repeated=b"", pause=0.0, scheme="http"):
    """Answers one request with `start`, then sends `repeated` until the client leaves."""

    def serve():
        with contextlib.suppress(OSError), listener.accept()[0] as peer:
            peer.recv(65536)
            peer.sendall(start)
            for _ in range(100_000 if repeated else 0):
                time.sleep(pause)
                peer.sendall(repeated)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        yield f"{scheme}://127.0.0.1:{listener.getsockname()[1]}"
        thread.join()


def get(url, timeout=60):
    return web.request("GET", f"{url}/", timeout=timeout)


@pytest.mark.parametrize(
    "reply",
    [
        OK + b"Content-Length: 3\r\n\r\n[1]",
        OK + b"\r\n\xef\xbb\xbf[1]",
        CHUNKED + b"1\r\n[\r\n2\r\n1]\r\n0\r\n\r\n",
    ],
)
def test_each_way_of_framing_a_body(reply):
    with server(reply) as url:
        assert get(url) == [1]


@pytest.mark.parametrize(
    ("start", "scheme"),
    [
        (b"", "http"),
        (OK + b"X: ", "http"),
        (OK + b"Content-Length: 999999\r\n\r\n", "http"),
        (CHUNKED, "http"),
        (b"\x16\x03\x03\x3f\xff", "https"),
    ],
)
def test_a_dripping_server_meets_the_deadline(start, scheme):
    with server(start, b"0", 0.05, scheme) as url, pytest.raises(web.WebError, match="within"):
        get(url, 0.3)


def test_a_silent_server_meets_the_deadline():
    with (
        socket.create_server(("127.0.0.1", 0)) as idle,
        pytest.raises(web.WebError, match="within"),
    ):
        get(f"http://127.0.0.1:{idle.getsockname()[1]}", 0.2)


def test_a_hung_resolver_meets_the_deadline(monkeypatch):
    def getaddrinfo(*_):
        time.sleep(delay)
        raise socket.gaierror(-3, "Temporary failure")

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    delay = 600
    with pytest.raises(web.WebError, match="within"):
        get("http://api.example.test", 0.1)
    delay = 0
    with pytest.raises(web.WebError, match=r"no reply from api\.example\.test: Temporary"):
        get("http://api.example.test")


def test_the_next_address_is_tried_when_one_refuses(monkeypatch):
    with server(OK + b"\r\n[]") as url, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        places = [closed.getsockname(), ("127.0.0.1", int(url.rpartition(":")[2]))]
        found = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", place) for place in places]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_: found)
        assert get("http://api.example.test") == []


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        (OK + b"Content-Length: 16777217\r\n\r\n", b""),
        (OK + b"\r\n", b" " * 65536),
        (CHUNKED + b"fffffffffff\r\n", b" " * 65536),
        (CHUNKED + b"0\r\n", b"X: " + b"y" * 60000 + b"\r\n"),
    ],
    ids=["declared", "endless", "chunk", "trailers"],
)
def test_an_enormous_reply_is_refused(start, repeated):
    with server(start, repeated) as url, pytest.raises(web.WebError) as caught:
        get(url)
    # Newer Pythons stop endless trailers before our own limit does.
    assert "16 MiB" in str(caught.value) or b"X: " in repeated


def test_a_reply_at_both_limits_is_accepted():
    with server(OK + b"\r\n" + (b"[" * 32 + b"]" * 32).ljust(16 * 2**20)) as url:
        assert str(get(url)).count("[") == 32


@pytest.mark.parametrize("depth", [33, 100_000])
def test_deep_nesting_is_refused(depth):
    body = b'{"a":' * depth + b"1" + b"}" * depth
    with server(OK + b"\r\n" + body) as url, pytest.raises(web.WebError, match="limit of 32"):
        get(url)


@pytest.mark.parametrize(
    "reply", [b"", b"SSH-2.0\r\n", OK + b"Content-Length: 9\r\n\r\n[]", CHUNKED + b"2\r\n[]\r\n"]
)
def test_a_reply_that_is_cut_short_is_an_error_even_if_it_parses(reply):
    with server(reply) as url, pytest.raises(web.WebError) as caught:
        get(url)
    assert caught.value.transient


def test_a_servers_words_cannot_steer_a_terminal():
    reply = b'HTTP/1.1 403 No\r\n\r\n{"code": "X", "message": "\\u001b[2J\\n"}'
    with server(reply) as url, pytest.raises(web.WebError) as caught:
        get(url)
    assert str(caught.value) == r"HTTP 403 X: \x1b[2J\n"


def test_retry_after():
    now = 784111777 - 60
    for value, delay in [
        (" 120 ", 120),
        ("1.5", 1.5),
        ("9" * 5000, 3600),
        ("Sun, 06 Nov 1994 08:49:37 GMT", 60),
        ("Sunday, 06-Nov-94 08:49:37 GMT", 60),
        ("Sun Nov  6 08:49:37 1994", 60),
        ("Sun, 06 Nov 1984 08:49:37 GMT", 0),
        *zip([None, "", "-5", "nan", "soon", "²"], itertools.repeat(None)),
    ]:
        assert web.retry_after(value, now) == delay


@given(st.lists(st.sampled_from(["Sun,", "06", "Nov", "9" * 30, "08:49", "-", "1.2.3", ",", "Z"])))
def test_no_retry_after_header_raises(words):
    assert 0 <= (web.retry_after(" ".join(words), 0) or 0) <= 3600


@pytest.mark.parametrize(
    "url", ["", "host", "ftp://h", "http://", "http://h:x", "http://a..b", "http://u:secret@h"]
)
def test_a_bad_url_is_refused_without_being_repeated(url):
    with pytest.raises(InputError, match=r"not of the form|is blank") as caught:
        endpoints.url(url)
    assert "secret" not in str(caught.value)
