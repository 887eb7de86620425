"""A guest's sources, wired to a stand-in metadata host and a real DNS server."""

import contextlib
import itertools
import json
import os
import re
import shutil
import socket
import subprocess
import time

from guestinit.addresses.floating import check_list
from guestinit.config import Config, DnsSettings, MetadataSettings
from guestinit.model import Machine
from guestinit.runtime.jobs import Jobs
from guestinit.sources.gather import Caller, Sources
from tests.standins.metadata import MetadataHost


def listing(nfsvolume="192.0.2.10:/exports/data", name="data"):
    return json.dumps([{"name": name, "nfsvolume": nfsvolume, "mountpoint": f"/mnt/{name}"}])


def until(condition, sources=None, trouble=None):
    deadline = time.monotonic() + 60
    while True:
        if sources:
            sources.poll(trouble or {})
        if condition():
            return sources
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def settle(sources, trouble=None):
    return until(lambda: not sources.busy(), sources, trouble)


def names(sources):
    return [volume.name for volume in sources.wanted().volumes]


def candidates(sources):
    return sources.candidates(sources.wanted().volumes[0])


def addresses(sources):
    return [candidate.address for candidate in candidates(sources).found]


class LoneSources(Sources):
    """With no agent's loop around them to collect their jobs."""

    def __init__(self, config, machine, transport, caller):
        self.jobs = Jobs(lambda: None)
        super().__init__(config, machine, transport, caller, self.jobs, check_list)

    def poll(self, trouble, doubts=None):
        return self.jobs.collect() | super().poll(trouble, doubts or {})


class Rig:
    def __init__(self, folder):
        self.folder = folder
        self.host = MetadataHost({"sdc:volumes": listing()})
        self.host.serve_unix(folder / "s")
        self.transport = f"unix:{folder}/s"
        self.machine = Machine("guest", "0", time.monotonic())
        self.config = Config(
            state_dir=folder / "state",
            run_dir=folder / "run",
            metadata=MetadataSettings(refill=3600, interval=3600),
            dns=DnsSettings(hosts_file=folder / "hosts", resolv_conf=folder / "resolv.conf"),
        )

    @property
    def fetches(self):
        return self.host.requests.count("sdc:volumes")

    def configure(self, section=None, **settings):
        if section:
            settings = {section: getattr(self.config, section)._replace(**settings)}
        self.config = self.config._replace(**settings)

    def open(self, caller=Caller.COMMAND):
        return LoneSources(self.config, self.machine, self.transport, caller)

    def look(self, caller=Caller.COMMAND, trouble=None):
        return settle(self.open(caller), trouble)

    def refresh(self):
        sources = self.open()
        sources.demand()
        return settle(sources)

    def reboot(self, identity="guest"):
        self.machine = Machine(identity, self.machine.boot + "'", time.monotonic())


# Each worker has its own, below those that the kernel hands out while dnsmasq is not listening.
FIRST_PORT = 20000 + 100 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw99")[2:])
PORTS = itertools.cycle(range(FIRST_PORT, FIRST_PORT + 100))


def is_free(port):
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


class Dnsmasq:
    """Authoritative for `test`; it refuses every other name."""

    def __init__(self, folder):
        self._log = folder / "dnsmasq.log"
        self._process = None
        self.port = next(filter(is_free, PORTS))

    def serve(self, *records):
        self.stop()
        program = shutil.which("dnsmasq", path=f"{os.environ['PATH']}:/usr/sbin")
        assert program, "install dnsmasq (Debian: dnsmasq-base)"
        options = "no-daemon conf-file=/dev/null no-resolv no-hosts bind-interfaces log-queries"
        options += f" listen-address=127.0.0.1 port={self.port} local=/test/ local-ttl=300"
        with self._log.open("w") as log:
            command = [program, *(f"--{each}" for each in [*options.split(), *records])]
            self._process = subprocess.Popen(command, stderr=log)
        until(lambda: "started" in self._log.read_text() or self._process.poll())
        assert self._process.poll() is None, self._log.read_text()

    @property
    def lookups(self):
        return len(self.queries("A"))

    def queries(self, kind):
        return re.findall(rf"query\[{kind}\] (\S+)", self._log.read_text())

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()
