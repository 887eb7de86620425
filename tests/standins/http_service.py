"""What the CloudAPI, VOLAPI and VMAPI stand-ins share: a JSON server that answers like restify."""

import json
import socket
import socketserver
import ssl
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from email.message import Message
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


@dataclass
class Request:
    method: str
    target: str
    headers: Message
    body: bytes
    at: float = field(default_factory=time.monotonic)

    @property
    def segments(self):
        return [unquote(each) for each in urlsplit(self.target).path.strip("/").split("/")]

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query))


@dataclass
class Reply:
    status: int
    document: object = None  # bytes are sent as they are
    headers: dict = field(default_factory=dict)


def refusal(status, code, message, **headers):
    names = {name.replace("_", "-"): value for name, value in headers.items()}
    return Reply(status, {"code": code, "message": message}, names)


class Service:
    """Serves inside `with`. `requests` records what came, and `script` holds replies to give
    before any real one. `intercept(request)` may return a reply too, or HANG_UP.
    """

    HANG_UP = Reply(0)

    def __init__(self, host="127.0.0.1", port=0, tls=None):
        """`tls` is the paths of a certificate and its key."""
        self.requests = []
        self.script = deque()
        self.intercept = lambda request: None
        self.clock_offset = 0.0
        self.lock = threading.RLock()
        self._server = _Server(self, host, port, tls)
        self.port = self._server.server_address[1]
        shown = f"[{host}]" if ":" in host else host
        self.url = f"{'https' if tls else 'http'}://{shown}:{self.port}"

    def __enter__(self):
        self._thread = threading.Thread(target=self.serve_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._thread.join()
        self._server.server_close()

    def serve_forever(self):
        self._server.serve_forever(poll_interval=0.02)

    def now(self):
        return time.time() + self.clock_offset

    def answer(self, request):
        raise NotImplementedError

    def handle(self, request):
        with self.lock:
            self.requests.append(request)
            if self.script:
                return self.script.popleft()
            return self.intercept(request) or self.answer(request)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, service, host, port, tls):
        self.service = service
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.tls = tls and ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if tls:
            self.tls.load_cert_chain(*tls)
        super().__init__((host, port), _Handler)

    def server_bind(self):
        # The base class looks its own name up, which stalls in a guest with no DNS.
        socketserver.TCPServer.server_bind(self)

    def finish_request(self, peer, address):
        try:
            with self.tls.wrap_socket(peer, server_side=True) if self.tls else peer.dup() as wire:
                _Handler(wire, address, self)
        except OSError:
            pass  # the client left, or did not trust us


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 60

    def respond(self):
        service = self.server.service
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = service.handle(Request(self.command, self.path, self.headers, body))
        if reply is Service.HANG_UP:
            self.close_connection = True
            return
        raw = isinstance(reply.document, bytes)
        content = reply.document if raw else json.dumps(reply.document).encode()
        self.send_response_only(reply.status)
        headers = {
            "Content-Type": "application/json",
            "Content-Length": len(content),
            "Date": formatdate(service.now(), usegmt=True),
        }
        for name, value in {**headers, **reply.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, *_):
        pass
