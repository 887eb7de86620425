"""Whether this kernel lets a move find its connections, and end them."""

import errno
import socket
import struct
from pathlib import Path

from guestinit.linux import sockets
from guestinit.model import Check
from guestinit.nfs import ports

_ANY_COOKIE = b"\xff" * 8


def checks(root: Path) -> list[Check]:
    return [_ending(), _source_ports(root)]


def _ending() -> Check:
    name = "ending connections"
    if _can_destroy():
        return Check(name, True, "a move can end the connections to the old address")
    risk = "this kernel cannot, so a move can wait for minutes until TCP gives up on the old one"
    return Check(name, True, risk, "use a kernel built with CONFIG_INET_DIAG_DESTROY", True)


def _can_destroy() -> bool:
    """Tries it on a socket of our own. The kernel looks at who is asking only if it could."""
    try:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address, port = listener.getsockname()
            named = struct.pack(">H2x16s20x8s", port, socket.inet_aton(address), _ANY_COOKIE)
            sockets.destroy(sockets.Connection(address, port, "", 0, socket.AF_INET, named))
            return not listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    except OSError as error:
        return error.errno not in (errno.EOPNOTSUPP, errno.EPROTONOSUPPORT)


def _source_ports(root: Path) -> Check:
    name, (least, most), known = "source ports", ports.configured(root), ports.kernel_ports()
    detail = f"the kernel connects from {least} to {most}"
    if least in known and most in known:
        return Check(name, True, detail)
    risk = f"{detail}, and only from {known[0]} to {known[-1]} is it sure to be fenced and moved"
    fix = f"keep sunrpc.min_resvport and max_resvport within {ports.LOWEST} to {known[-1]}"
    return Check(name, True, risk, fix, warning=True)
