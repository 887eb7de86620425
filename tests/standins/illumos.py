"""Gives Linux the habits of illumos's TCP. docs/contributing.md has the source of each."""

import errno
import fcntl
import os
import socket
import struct
import termios

PORTS = range(1023, 511, -1)  # the kernel takes each in turn. Linux draws from them.
RULES = """
table inet illumos {
    set asleep { type ipv4_addr; flags dynamic; timeout 10s; }
    chain output {
        type filter hook output priority 0;
        tcp dport 512-1023 tcp flags & (syn | rst) == syn tcp option timestamp missing drop
        tcp flags & rst != 0 limit rate over 40/second burst 40 packets drop
        oif lo tcp sport 2049 tcp flags & rst != 0 tcp sequence 0 add @asleep { ip saddr }
        oif lo tcp dport 2049 tcp flags & (syn | ack) == syn ip daddr @asleep drop
    }
}
"""
I_STR, TCP_IOC_ABORT_CONN = ord("S") << 8 | 0o10, (ord("T") << 8) + 91
linux_ioctl = fcntl.ioctl


def kill_connections(address):
    os.spawnlp(os.P_WAIT, "sh", "sh", "-c", f"ss -Kt dst '[{address}]' >/dev/null")


def ioctl_of(brand, abort=kill_connections):
    def ioctl(file, command, *arguments):
        if command == termios.TIOCOUTQ or (command == I_STR and brand == "lx"):
            raise OSError(errno.ENOTTY if brand == "lx" else errno.EINVAL, "no such ioctl")
        if command == I_STR:
            return abort(address_to_abort(*arguments))
        return linux_ioctl(file, command, *arguments)

    return ioctl


def address_to_abort(strioctl):
    """Takes only a request for every connection to one address."""
    import ctypes

    command, _, size, where = struct.unpack("iiiP", strioctl)
    if (command, size) != (TCP_IOC_ABORT_CONN, 2 * 256 + 12):
        raise OSError(errno.EINVAL, "not a tcp_ioc_abort_conn_t")
    local, remote, first, last, _ = struct.unpack("256s256siii", ctypes.string_at(where, size))
    family, port = struct.unpack_from("HH", remote)
    if local[:2] != remote[:2] or any(local[2:]) or port or not -2 <= first <= 0 <= last <= 6:
        raise OSError(errno.EINVAL, "it would miss connections")
    return socket.inet_ntop(family, remote[4:8] if family == socket.AF_INET else remote[8:24])


def install(brand):
    fcntl.ioctl = ioctl_of(brand)
    if brand == "smartos":
        del socket.TCP_USER_TIMEOUT
