"""Has systemd-resolved ask anew for a name that it has cached. It knows which link's server to ask.

This is its Varlink interface, which has had the flag since systemd 248.
"""

import json
import socket
from contextlib import suppress

STUB = ("127.0.0.53", 53)
_SOCKET = "/run/systemd/resolve/io.systemd.Resolve"
_NO_CACHE = 1 << 12
_TIMEOUT = 0.5


def refresh(name: str) -> None:
    """The answer goes into its cache, where the next lookup finds it."""
    parameters = {"name": name, "flags": _NO_CACHE}
    call = {"method": "io.systemd.Resolve.ResolveHostname", "parameters": parameters}
    with suppress(OSError), socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(_TIMEOUT)
        sock.connect(_SOCKET)
        sock.sendall(json.dumps(call).encode() + b"\0")
        sock.recv(1)
