"""Netlink sockets that only say that something changed, which is enough to wake the loop."""

import socket

_ROUTE, _NETFILTER = 0, 12
_LINKS_ADDRESSES_ROUTES_RULES = 0x1 | 0x10 | 0x100 | 0x40 | 0x400 | 0x80 | 0x40000
_NFTABLES = 1 << 6


class Subscription:
    def __init__(self, protocol: int, groups: int) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
        self._socket.setblocking(False)
        self._socket.bind((0, groups))

    def fileno(self) -> int:
        return self._socket.fileno()

    def has_news(self) -> bool:
        """Whether anything has happened since the last call."""
        for count in range(1024):
            try:
                self._socket.recv(1)
            except BlockingIOError:
                return count > 0
            except OSError:
                continue  # the queue overflowed, which is news too
        return True


def network() -> Subscription:
    return Subscription(_ROUTE, _LINKS_ADDRESSES_ROUTES_RULES)


def firewall() -> Subscription:
    return Subscription(_NETFILTER, _NFTABLES)
