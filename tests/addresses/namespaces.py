"""Hosts on switches, each in a network namespace that ends with the test."""

import contextlib
import ctypes
import json
import os
import socket
import subprocess
import threading
import time
from pathlib import Path

from guestinit.addresses.reconciler import Addresses
from guestinit.config import Config

CLONE_NEWNET = 0x40000000
HERE = "/proc/thread-self/ns/net"
libc = ctypes.CDLL(None, use_errno=True)


def check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def until(condition, seconds=60):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "the condition never held"
        time.sleep(0.05)
    return result


def family(ip):
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def listed(*entries):
    return json.dumps([{"address": e} if isinstance(e, str) else e for e in entries])


def states(outcome):
    return {status["address"]: status["state"] for status in outcome.statuses}


def actions(outcome):
    return [(action["action"], action["address"]) for action in outcome.actions]


class Host:
    def __init__(self, cleanup):
        self.cleanup = cleanup
        with self._returning():
            check(libc.unshare(CLONE_NEWNET))
            self.fd = os.open(HERE, os.O_RDONLY)
        cleanup.callback(os.close, self.fd)
        self.sysctl("ipv6/conf/default/accept_dad", 0)
        self.sysctl("ipv4/conf/all/promote_secondaries", 0)
        self.sysctl("ipv4/conf/default/promote_secondaries", 0)
        self.ip("link set lo up")
        self.forget()

    @contextlib.contextmanager
    def _returning(self):
        with open(HERE) as home:
            try:
                yield
            finally:
                check(libc.setns(home.fileno(), CLONE_NEWNET))

    @contextlib.contextmanager
    def entered(self):
        """This thread, and the threads and processes that it starts, are in the namespace."""
        with self._returning():
            check(libc.setns(self.fd, CLONE_NEWNET))
            yield

    def ip(self, *commands, options=()):
        with self.entered():
            done = subprocess.run(
                ["ip", *options, "-batch", "-"],
                input="\n".join(commands),
                capture_output=True,
                text=True,
            )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def sysctl(self, name, value=None):
        with self.entered():
            path = Path("/proc/sys/net", name)
            if value is not None:
                path.write_text(str(value))
            return path.read_text().strip()

    def link(self, name="eth0"):
        return json.loads(self.ip(f"link show dev {name}", options=["-j"]))[0]

    def wait_until_up(self, name="eth0"):
        until(lambda: self.link(name)["operstate"] == "UP")

    def addresses(self, name="eth0"):
        shown = json.loads(self.ip(f"addr show dev {name}", options=["-j"]))[0]["addr_info"]
        return [f"{a['local']}/{a['prefixlen']}" for a in shown if a["scope"] == "global"]

    def snapshot(self):
        """Addresses, routes and rules, as iproute2 sees them."""
        commands = ("addr show scope global", "route show table all", "rule show")
        text = "".join(self.ip(*commands, options=["-o", version]) for version in ("-4", "-6"))
        return {line for line in text.splitlines() if "fe80" not in line.split(" dev ")[0]}

    def serve(self, port=7):
        """Tells each caller the address that it called from, and holds the connection."""
        with self.entered():
            listener = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)

        def accept():
            with listener, contextlib.ExitStack() as held, contextlib.suppress(OSError):
                while True:
                    connection, caller = listener.accept()
                    held.enter_context(connection)
                    with contextlib.suppress(OSError):
                        connection.send(caller[0].removeprefix("::ffff:").encode())

        threading.Thread(target=accept, daemon=True).start()
        self.cleanup.callback(listener.shutdown, socket.SHUT_RDWR)

    def connect(self, ip, port=7, source=None, timeout=20, source_port=0):
        with self.entered():
            ours = (source or "", source_port) if source or source_port else None
            sock = socket.create_connection((ip, port), timeout, ours)
        return self.cleanup.enter_context(sock)

    def reaches(self, ip, timeout=20, source_port=0):
        try:
            return bool(self.connect(ip, timeout=timeout, source_port=source_port).recv(64))
        except OSError:
            return False

    def misses(self, ip, source_port=0):
        return not self.reaches(ip, 0.3, source_port)

    def has_caller(self):
        with self.entered():
            return bool(subprocess.check_output(["ss", "-Htn", "state", "established"]))

    def source_towards(self, ip):
        with self.entered(), socket.socket(family(ip), socket.SOCK_DGRAM) as sock:
            sock.connect((ip, 7))
            return sock.getsockname()[0]

    def forget(self, **settings):
        """A new agent, which has nothing but the kernel to go by."""
        self.agent = Addresses(Config(addresses_enabled=True)._replace(**settings), "netlink")

    def reconcile(self, listed, nics=None, servers=()):
        with self.entered():
            return self.agent.reconcile(listed, nics, servers)

    def preview(self, listed, nics=None, servers=()):
        with self.entered():
            return self.agent.preview(listed, nics, servers)


class Switch(Host):
    def __init__(self, cleanup):
        super().__init__(cleanup)
        self.ports = 0
        self.sysctl("ipv6/conf/default/disable_ipv6", 1)
        self.ip("link add br0 up type bridge mcast_snooping 0")

    def plug(self, host, name, *addresses):
        self.ports += 1
        port, path = f"port{self.ports}", f"/proc/{os.getpid()}/fd/{host.fd}"
        self.ip(
            f"link add {port} index {100 + self.ports} type veth peer name {name} netns {path}",
            f"link set {port} master br0 up",
        )
        host.ip(f"link set {name} up", *(f"addr add {a} dev {name}" for a in addresses))
        host.wait_until_up(name)
        self.wait_until_up(port)
        return host

    def host(self, *addresses):
        host = self.plug(Host(self.cleanup), "eth0", *addresses)
        host.serve()
        return host
