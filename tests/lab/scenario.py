"""A volume as a scenario sees it: its export, its entry in the metadata, and a writer on it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Optional

from tests.lab.exports import Export
from tests.lab.writer import Writer

PROTOCOLS = {"v3": "vers=3", "v3-nconnect": "vers=3,nconnect=4", "v4.1": "vers=4.1"}
BOOT_DROP_IN = "/etc/systemd/system/guestinit-boot.service.d/brief.conf"
BRIEF_BOOT = "[Service]\nExecStart=\nExecStart=/usr/bin/guestinit boot --timeout 6\n"


@dataclass
class Volume:
    name: str
    export: Export
    host: str
    mountpoint: str
    options: str = ""
    mode: str = "rw"
    writer: Optional[Writer] = None

    @property
    def server(self):
        return self.export.server

    @property
    def named(self):
        return self.host.endswith(".test")

    @property
    def entry(self):
        return {
            "name": self.name,
            "nfsvolume": self.export.at(self.host),
            "mountpoint": self.mountpoint,
            "mode": self.mode,
            "options": self.options,
        }


class Scenario:
    """Volumes listed in `guestinit:volumes`, by address or, with `named`, through DNS."""

    def __init__(self, lab):
        self.lab = lab
        self.volumes = []

    def add(self, name="data", options="", export=None, named=False, mountpoint=None, **fields):
        export = export or self.lab.server().export()
        host = f"{name}.example.test" if named else export.server.address
        volume = Volume(name, export, host, mountpoint or f"/mnt/{name}", options, **fields)
        self.volumes.append(volume)
        self.announce(volume, export.server.address)
        return volume

    def add_each_protocol(self, **fields):
        return [self.add(name, options, **fields) for name, options in PROTOCOLS.items()]

    def remove(self, volume):
        self.volumes.remove(volume)
        self.publish()

    def publish(self):
        self.lab.publish(*(volume.entry for volume in self.volumes))

    def announce(self, volume, *addresses):
        if volume.named:
            self.lab.dns.set(volume.host, *addresses)
        else:
            (volume.host,) = addresses
        self.publish()

    def start(self, writers=True):
        self.lab.daemon.start()
        for volume in self.volumes:
            self.lab.wait_for(volume.name, ready=True)
        if writers:
            self.write()

    def write(self, *volumes, pause=0.2):
        def start(volume):
            volume.writer = self.lab.writer(volume.mountpoint, pause=pause)

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(start, volumes or self.volumes))

    def move(self, volume, address=None, subnet="main"):
        """The old address goes dead, and the new one is served and announced."""
        address = volume.server.move(address, subnet)
        self.announce(volume, address)
        return address

    def arrived(self, volume, address=None, timeout=60):
        self.lab.wait_for(volume.name, address=address or volume.server.address, timeout=timeout)
        if volume.writer:
            volume.writer.wait_for_progress(timeout=timeout)

    def verify(self, *volumes):
        """Each writer's lock is still held on the server, and none of its bytes is lost.

        Returns how many records they wrote.
        """
        volumes = volumes or self.volumes
        for volume in volumes:
            assert not volume.export.rival_can_lock(volume.writer.name), volume.name
            volume.writer.ask_to_stop()
        return sum(volume.writer.verify(volume.export) for volume in volumes)
