"""A volume as a scenario sees it: its export, its entry in the metadata, and a writer on it."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Optional

from guestinit.status.documents import needs_attention
from tests.lab.exports import Export
from tests.lab.writer import Writer

PROTOCOLS = {"v3": "vers=3", "v3-nconnect": "vers=3,nconnect=4", "v4.1": "vers=4.1"}
BOOT_DROP_IN = "/etc/systemd/system/guestinit-boot.service.d/brief.conf"
BRIEF_BOOT = "[Service]\nExecStart=\nExecStart=/usr/bin/guestinit boot --timeout 6\n"


def assert_well_but_for_stranded_locks(report):
    """A version 3 lock that was held through a move is rightly reported. Nothing else may be."""
    assert (report["problems"], report["metadata"]["error"]) == ([], None)
    for volume in report["volumes"]:
        assert not needs_attention({**volume, "stranded_locks": None}), volume
    assert report["health"] == "ok" or any(v["stranded_locks"] for v in report["volumes"])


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

    def write(self, *volumes, pause=0.2, lock=True):
        def start(volume):
            volume.writer = self.lab.writer(volume.mountpoint, pause=pause, lock=lock)

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(start, volumes or self.volumes))

    def move(self, volume, address=None, subnet="main"):
        """The old address goes dead, and the new one is served and announced."""
        address = volume.server.move(address, subnet)
        self.announce(volume, address)
        return address

    def arrived(self, volume, address=None, timeout=60):
        """If a planned move waits for version 3 locks, their holders let go until it is made."""
        address, released = address or volume.server.address, []

        def is_there():
            status = self.status(volume)
            for writer in (each.writer for each in self.volumes if each.writer not in released):
                if writer and re.search(rf"would strand.*\({writer.pid}\)", str(status)):
                    released.append(writer)
                    writer.toggle_lock()
            return (status.get("state"), status.get("address")) == ("mounted", address)

        self.lab.wait_until(is_there, lambda: f"{address}: {self.status(volume)}", timeout)
        for writer in released:
            writer.toggle_lock()
        if volume.writer:
            volume.writer.wait_for_progress(timeout=timeout)

    def status(self, volume):
        listed = (self.lab.daemon.published() or {}).get("volumes", [])
        return next((status for status in listed if status["name"] == volume.name), {})

    def verify(self, *volumes):
        """None of each writer's bytes is lost, and its lock is held until it lets go. It can change
        the lock unless the status says that it is stranded, and either way a rival then gets it.

        Returns how many records they wrote.
        """
        volumes = volumes or self.volumes
        stranded = [volume for volume in volumes if self.status(volume).get("stranded_locks")]
        for volume in volumes:
            assert not volume.export.rival_can_lock(volume.writer.name), volume.name
            if volume.server.has_frozen_locks and "vers=3" in volume.options:
                volume.writer.toggle_lock(), volume.writer.toggle_lock()
            volume.writer.ask_to_stop()
        records = sum(volume.writer.verify(volume.export) for volume in volumes)
        if stranded and not self.lab.daemon.pid():
            self.lab.guestinit("refresh")
        for volume in volumes:
            outcome = volume.writer.lock_events()[-1]
            assert outcome == "changed" or volume in stranded, (volume.name, outcome)
            is_free = partial(volume.export.rival_can_lock, volume.writer.name)
            self.lab.wait_until(
                is_free, f"a rival to get {volume.name}'s lock", 60 + 5 * len(volumes)
            )
        return records
