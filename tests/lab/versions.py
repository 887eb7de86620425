"""A scenario with a volume for each NFS version, each on a server of its own, side by side."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.lab.scenario import Scenario
from tests.lab.servers import LEASE

VERSIONS = ("3", "4.0", "4.2")
REAL_LEASE = 90


class Versions(Scenario):
    def __init__(self, lab, flavour=None, lease=LEASE, versions=VERSIONS, **export):
        super().__init__(lab)
        self.flavour = flavour
        for version in versions:
            server = lab.server(flavour)
            server.set_up(lease)
            self.add(f"v{version}", f"vers={version}", server.export(**export), named=True)

    def each(self, function, *others):
        """Calls it for all volumes at once, each with its item of every other list."""
        with ThreadPoolExecutor(len(self.volumes)) as pool:
            return list(pool.map(function, self.volumes, *others))

    def servers(self):
        """Another for each volume."""
        return [self.lab.server(volume.server.flavour) for volume in self.volumes]

    def second_nodes(self):
        return self.each(lambda volume, server: server.serve(volume.export), self.servers())

    def start_writers(self, kind="append", lock=False, pause=0.1):
        def start(volume):
            volume.writer = self.lab.writer(volume.mountpoint, kind=kind, lock=lock, pause=pause)

        self.start(writers=False)
        self.each(start)

    def in_each_mount(self, script):
        self.each(lambda volume: self.lab.run(f"cd {volume.mountpoint}; {script}"))

    def on_each_disk(self, script):
        self.each(lambda volume: volume.server.run(f"cd {volume.export.path}; {script}"))

    def point_at(self, *places):
        """Each name gives the addresses of its item of every list of exports or volumes."""
        for volume, *its in zip(self.volumes, *places):
            self.lab.dns.records[volume.host] = [place.server.address for place in its]
        self.lab.dns.reload()

    def arrive_at(self, places, timeout=60):
        for volume, place in zip(self.volumes, places):
            self.arrived(volume, place.server.address, timeout)

    def check(self, places):
        """The exit code, `cause` and `server` of `guestinit check`, for each volume."""

        def check(volume, place):
            result = self.lab.guestinit("check", volume.name, place.server.address, "--json")
            document = json.loads(result.stdout)
            return result.returncode, document["cause"], document.get("server")

        return self.each(check, places)

    def verify_writers(self, exports=None):
        exports = exports or [volume.export for volume in self.volumes]

        def verify(volume, export):
            # Linux's server calls a 4.0 client back from the address that it first had. If it has
            # lost that, a COMMIT that recalls a delegation waits for the lease to end.
            volume.writer.stop(60 + 2 * volume.server.lease * (volume.options == "vers=4.0"))
            volume.writer.verify(export)

        self.each(verify, exports)
        for volume in self.volumes:
            volume.writer = None

    def changes(self):
        """The events that took a mount to another address."""
        return [e for e in self.lab.events() if e["kind"] in ("moved", "remounted", "replaced")]
