"""Names as the system resolves them, by whatever means nsswitch.conf gives it."""

import socket

from guestinit.errors import GuestinitError
from guestinit.runtime import child

_TIMEOUT = 20


def resolve(name: str) -> set[str]:
    """No address, if there is no such name. In a child: libc's lookup has no deadline, loads
    modules that would stay, and may not notice that its settings have changed."""
    return child.call(f"looking up {name}", _TIMEOUT, _ask, name.encode())


def _ask(name: bytes) -> set[str]:
    try:
        return {str(each[4][0]) for each in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)}
    except socket.gaierror as error:
        if error.errno in (socket.EAI_NONAME, getattr(socket, "EAI_NODATA", None)):
            return set()
        raise GuestinitError(f"the system's resolver says: {error.strerror}") from None
