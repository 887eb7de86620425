"""What the kernel says of an address, with no packet sent."""

import errno
import socket
from contextlib import suppress
from typing import Optional


def family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def source_for(address: str) -> Optional[str]:
    """The address from which this guest would reach that one, or None with no route."""
    with suppress(OSError), socket.socket(family(address), socket.SOCK_DGRAM) as sock:
        sock.connect((address, 9))
        return str(sock.getsockname()[0])
    return None


def is_local(address: str) -> bool:
    try:
        with socket.socket(family(address), socket.SOCK_DGRAM) as sock:
            sock.bind((address, 0))
    except OSError as error:
        return error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
    return True
