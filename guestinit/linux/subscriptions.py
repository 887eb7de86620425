"""Netlink sockets that only say that something changed, which is enough to wake the loop."""

import socket

from guestinit.linux import netlink

_LINKS_ADDRESSES_ROUTES_RULES = 0x1 | 0x10 | 0x100 | 0x40 | 0x400 | 0x80 | 0x40000
_NFTABLES = 1 << 6


class Subscription:
    def __init__(self, protocol: int, groups: int, about: bytes = b"") -> None:
        """Only messages that contain `about` are news."""
        self._about = about
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
        self._socket.setblocking(False)
        self._socket.bind((0, groups))

    def fileno(self) -> int:
        return self._socket.fileno()

    def has_news(self) -> bool:
        """Whether anything has happened since the last call."""
        has_news = False
        for _ in range(1024):
            try:
                has_news |= self._about in self._socket.recv(1 << 16)
            except BlockingIOError:
                return has_news
            except OSError:
                has_news = True  # the queue overflowed
        return True


def network() -> Subscription:
    return Subscription(socket.NETLINK_ROUTE, _LINKS_ADDRESSES_ROUTES_RULES)


def firewall(prefix: str) -> Subscription:
    """Each change names its table, a flush of the whole ruleset too."""
    return Subscription(netlink.NETFILTER, _NFTABLES, prefix.encode())
