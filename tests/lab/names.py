"""The guest's name server, a real dnsmasq. Names that it doesn't know get NXDOMAIN."""

import re
import signal

import dns.name

from tests.lab.network import NAMESERVER
from tests.lab.waiting import wait_until

HOSTS = "/run/lab/dns-hosts"
DEFAULT_TTL = 30  # as on CNS
DNSMASQ = "exec dnsmasq --no-daemon --conf-file=/dev/null --no-resolv --no-hosts --log-facility=-"
DNSMASQ = DNSMASQ.split()
ROTATING = ["exec", "python3", "-uI", "/opt/lab/tests/lab/inside/rotating.py"]
AUTHORITY = "192.0.2.54"
AS_AUTHORITY = [
    *("--bind-interfaces", f"--listen-address={AUTHORITY}"),
    f"--dns-rr=example.test,2,{dns.name.from_text('ns.example.test').to_wire().hex()}",
    f"--host-record=ns.example.test,{AUTHORITY}",
]


class Dns:
    address = NAMESERVER

    def __init__(self, network):
        self.network = network
        self.guest = network.guest
        self.process = self.reloaded = None
        self.records, self.ttl = {}, DEFAULT_TTL
        self._log_start = self._seen = 0
        self._cache = None
        self._rotates = False

    def set(self, name, *addresses):
        """Replaces the name's A and AAAA records, and returns once they are served."""
        self.records[name] = addresses
        self.reload()

    def reload(self):
        """Serves `records` as they now stand, from just after `reloaded` on the guest's clock."""
        if self.process:
            self._write_hosts()
            self._seen += len(self._log(self._seen))
            self.reloaded = self.guest.now()
            self.process.signal(signal.SIGHUP)
            self._wait_for_hosts(self._seen)

    def remove(self, name):
        self.set(name)

    def set_ttl(self, seconds):
        self.ttl = seconds
        if self.process:
            self.stop()
            self.start()

    def put_a_cache_in_front(self):
        """The guest's resolver becomes a second dnsmasq, which caches the zone's own server."""
        self.stop()
        self.network.switch.run(f"ip address replace {AUTHORITY}/24 dev br-eth0")
        options = [f"--listen-address={NAMESERVER}", f"--server={AUTHORITY}"]
        self._cache = self.network.switch.spawn([*DNSMASQ, "--bind-interfaces", *options])
        wait_until(lambda: "started" in self._cache.output(), self._cache.output)
        self.start()

    def rotate(self):
        """From now on each answer has one of the name's addresses, drawn at random."""
        self.stop()
        self._rotates = True
        self.start()

    def refill_cache(self, name):
        """It then holds the name's present address for a whole TTL."""
        self._cache.signal(signal.SIGHUP)
        self.guest.run(["getent", "ahostsv4", name])

    def queries(self):
        """(type, name) of each query since the test began or the server last started."""
        return re.findall(r"query\[(\w+)\] (\S+) from", self._log(self._log_start))

    def start(self):
        self._write_hosts()
        options = [
            *("--local=/#/", "--log-queries", f"--addn-hosts={HOSTS}", f"--local-ttl={self.ttl}"),
            *(AS_AUTHORITY if self._cache else ()),
        ]
        rotating = [*ROTATING, AUTHORITY if self._cache else NAMESERVER, HOSTS, self.ttl]
        command = rotating if self._rotates else [*DNSMASQ, *options]
        self.process = self.network.switch.spawn(command, lasting=True)
        self._log_start = self._seen = 0
        self._wait_for_hosts(0)

    def stop(self):
        if self.process:
            self.process.kill()
        self.process = None

    def reset(self):
        changed = self.ttl != DEFAULT_TTL or not self.process or self._cache or self._rotates
        if self._cache:
            self._cache.kill()
        self._cache, self._rotates = None, False
        self.records, self.ttl = {}, DEFAULT_TTL
        if changed:
            self.stop()
            self.start()
        else:
            self.reload()
            self._log_start = self._seen + len(self._log(self._seen))

    def _write_hosts(self):
        lines = [f"{address} {name}\n" for name, all in self.records.items() for address in all]
        self.guest.write(HOSTS, "".join(lines))

    def _wait_for_hosts(self, offset):
        wait_until(lambda: f"read {HOSTS}" in self._log(offset), self.process.output, every=0.02)

    def _log(self, offset):
        return self.guest.read_bytes(self.process.log, offset).decode("latin-1")
