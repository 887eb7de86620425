"""A network for the KVM image: one tap device and an NFS server, in namespaces with no way out."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.images.built import CHECKOUT
from tests.images.sandbox import Sandbox
from tests.lab.waiting import wait_until

GATEWAY = "192.0.2.1"
EXPORTS = ("data", "other")
GANESHA = """
NFS_CORE_PARAM { Protocols = 4; Enable_NLM = false; Enable_RQUOTA = false; Enable_UDP = false; }
NFSV4 { Graceless = true; Only_Numeric_Owners = true; }
""" + "".join(
    f"EXPORT {{ Export_Id = {number}; Path = /exports/{name}; Pseudo = /exports/{name}; "
    "Access_Type = RW; Squash = No_Root_Squash; SecType = sys; FSAL { Name = VFS; } }\n"
    for number, name in enumerate(EXPORTS, 1)
)


@dataclass
class Export:
    folder: Path

    def read_bytes(self, name):
        return (self.folder / name).read_bytes()


class Site(Sandbox):
    """The server is Ganesha, since the image has none inside and the host's kernel may not."""

    def __init__(self, folder):
        super().__init__("server", folder)
        self.address = None
        self._host = 100
        self.write("/etc/ganesha/ganesha.conf", GANESHA)
        self.outside(f"""
            ip tuntap add tap0 mode tap
            ip address add {GATEWAY}/24 dev tap0
            ip link set tap0 up
            cd {self.folder}
            for name in {" ".join(EXPORTS)}; do
                mke2fs -qF -t ext4 $name.img 64M
                mount --mkdir -o loop $name.img root/exports/$name
            done
        """)
        self.move()
        ganesha = "mkdir -p /run/ganesha; exec ganesha.nfsd -F -L /tmp/ganesha.log"
        self._server = subprocess.Popen(
            [*self.enter, CHECKOUT / "images/enter.sh", self.root, "sh", "-c", ganesha]
        )
        wait_until(lambda: "NFS SERVER INITIALIZED" in self._log(), self._log)

    def __exit__(self, *_):
        self._server.kill()
        self._server.wait()
        super().__exit__()

    def export(self, name):
        return Export(self.path(f"/exports/{name}"))

    def vanish(self):
        if self.address:
            self.outside(f"ip address delete {self.address}/24 dev tap0")
        self.address = None

    def move(self):
        self.vanish()
        self._host += 1
        self.address = f"192.0.2.{self._host}"
        self.outside(f"ip address add {self.address}/24 dev tap0")
        return self.address

    def _log(self):
        log = self.path("/tmp/ganesha.log")
        return log.read_text() if log.exists() else ""
