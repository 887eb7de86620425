"""The lab's NFS servers, each in a namespace of its own: Linux's, NFS-Ganesha, and stand-ins
for sdc-nfs and rclone."""

import shlex
import signal
from dataclasses import replace

from tests.lab.exports import Export, serial_numbers
from tests.lab.network import TUNING, Namespace, ip, placed
from tests.lab.waiting import wait_until

LEASE = GRACE = 10  # seconds; the least that the kernel takes
TRACKER = "if command -v nfsdcld; then nfsdcld; fi"


class Server:
    """A machine with addresses and disks. A subclass runs its NFS service."""

    daemons = ""  # those that outlive a restart of the service
    # Once a version 3 lock has been reclaimed, Ganesha takes a change of it for a rival's request.
    # A stock mount of a server that never moves fails alike.
    has_frozen_locks = False
    lease = LEASE  # of a Ganesha, which may drop a client's locks the moment that it ends
    grace = GRACE  # of a Linux server
    remembers_clients = True  # so that version 4 can reclaim after a restart

    def __init__(self, network, flavour):
        self.network = network
        self.guest = network.guest
        self.flavour = flavour
        self.addresses = []
        self.former_addresses = []
        self.exports = []
        self.running = True
        self._set_up = (LEASE, None)
        self._is_hidden = self._is_slowed = False

    @property
    def address(self):
        return self.addresses[-1]

    def run(self, command, **options):
        return self.namespace.run(command, **options)

    def export(self, path="/exports/data", fsid=None, options="", has_journal=False):
        fsid = fsid or next(serial_numbers)
        return self.add(Export(self, path, fsid, options, has_journal=has_journal))

    def serve(self, export):
        """Serves a snapshot, or as a second node another server's export, with the same handles."""
        return self.add(replace(export, server=self))

    def add(self, export):
        export.attach()
        self.exports.append(export)
        return export

    def add_address(self, address=None, subnet="main"):
        """Takes `address`, or a fresh one in the subnet main, other, ipv6 or second."""
        address = address or self.network.fresh_address(subnet)
        self.set_addresses([*self.addresses, address])
        return address

    def remove_address(self, address=None):
        """With no argument, removes them all."""
        self.set_addresses([kept for kept in self.addresses if address not in (None, kept)])

    def move(self, address=None, subnet="main"):
        """Drops every address and takes a new one, which it returns."""
        address = address or self.network.fresh_address(subnet)
        self.set_addresses([address])
        return address

    def set_addresses(self, addresses):
        gone = [address for address in self.addresses if address not in addresses]
        new = [address for address in addresses if address not in self.addresses]
        if gone or new:
            changes = ip(
                *(f"address delete {placed(address)}" for address in gone),
                *(f"address add {placed(address)}" for address in new),
            )
            # The guest forgets who had the address before, as it would on a gratuitous ARP.
            forget = ip(*(f"neighbour flush to {address}" for address in new))
            enter = f"nsenter -t {self.namespace.pid} -n "
            self.guest.run(enter + changes + (forget if new else ""))
        self.addresses = list(addresses)
        self.former_addresses += gone
        self.network.used.update(new)

    def black_hole(self):
        """Drops every packet in silence, until `restore`."""
        chains = "".join(
            f"chain {hook} {{ type filter hook {hook} priority 0; {side} != lo drop; }}; "
            for hook, side in [("input", "iifname"), ("output", "oifname")]
        )
        self.run(["nft", f"table inet hole {{ {chains} }}"])
        self._is_hidden = True

    def stall(self, delay=20):
        """Requests wait, until `wake`, and are still carried out: here each `delay` s late."""
        self._shape(f"netem limit 100000 delay {delay}s")

    def wake(self):
        self._shape("netem limit 100000 delay 0s")

    def throttle(self, megabits):
        """Limits what it receives in a second, until `restore`."""
        self._shape(f"tbf rate {megabits}mbit burst 128k latency 30ms")

    def _shape(self, discipline):
        self.network.switch.run(f"tc qdisc replace dev {self._port} root {discipline}")
        self._is_slowed = True

    @property
    def _port(self):
        return f"eth0-{self.namespace.pid}"

    def restore(self):
        """Mends its network. Packets that a stall still holds are lost."""
        if self._is_slowed:
            self.network.switch.run(f"tc qdisc delete dev {self._port} root")
        if self._is_hidden:
            self.run("nft delete table inet hole")
        self._is_hidden = self._is_slowed = False

    def cut_power(self):
        """Falls silent, and loses its connections and all that it had not synced."""
        self.black_hole()
        disks = [export.lose_unsynced() for export in self.exports]
        self.run("ss -K -t")
        self.stop()
        for export, disk in zip(self.exports, disks):
            export.swap_disk(disk)

    def restore_power(self):
        self.restore()
        self.start()

    def restart(self, move=False, new_fsid=False, subnet="main"):
        """A reboot: opens and locks are forgotten, and a grace period follows."""
        self.stop()
        if move:
            self.move(subnet=subnet)
        if new_fsid:
            self.renumber()
        self.start()

    def migrate(self):
        """To another compute node: the same address and files, with new handles."""
        self.stop()
        for export in self.exports:
            export.fsid = export.number = next(serial_numbers)
            self.run(self.export_script(export))
        self.start()

    def set_up(self, lease=LEASE, host_name=None):
        """Before it has clients. Real servers have a lease of 90 s, and twins one host name."""
        if (lease, host_name) != self._set_up:
            self._set_up, self.lease = (lease, host_name), lease
            self.stop()
            self.run(self._naming_script())
            self.start(grace=False)

    def _naming_script(self):
        name = self._set_up[1] or f"server{self.namespace.pid}"
        return f"echo {name} >/proc/sys/kernel/hostname\n"

    def renumber(self):
        raise NotImplementedError(f"a {self.flavour} server's fsid is part of its handles")

    def export_script(self, export):
        return ""

    def withdraw(self, export):
        """Stops serving an export that has left `exports`."""

    def power_on(self):
        """Builds the server, also after the guest has rebooted, from what this object knows."""
        self.namespace = Namespace(self.guest, self.network.switch)
        self.run(TUNING)
        self.network.plug(self.namespace.pid, "eth0", "eth1")
        self.run(
            ip("link set lo up", "link set eth0 up", "link set eth1 up")
            + self._naming_script()
            + "mount -t tmpfs -o mode=755 run /run\n"
            "mount -t tmpfs -o mode=755 state /var/lib/nfs\n"
            "cd /var/lib/nfs\n"
            "mkdir sm sm.bak /run/rpcbind\n"
            f"rpcbind; {self.daemons}",
            lasting=True,
        )
        for export in self.exports:
            export.attach()
        if self.running:
            self.start(grace=False)
        addresses, self.addresses = self.addresses, []
        self.set_addresses(addresses)
        self._is_hidden = self._is_slowed = False

    def clear(self):
        """Stops it, and makes it fit to be started for the next test."""
        exports, self.exports = self.exports, []
        addresses, self.addresses, self.former_addresses = self.addresses, [], []
        self.lease, self.grace, self._set_up = LEASE, GRACE, (LEASE, None)
        self.run(
            ip(*(f"address delete {placed(address)}" for address in addresses))
            + self.clear_script()
            + "".join(export.discard_script() for export in reversed(exports))
            + self._naming_script()
        )
        self.running = False


class Linux(Server):
    VERSIONS = {  # noqa: RUF012
        "default": "-V 3 -V 4",
        "triton1": "-V 3 -N 4",  # as Triton's first server: no lock manager either
        "v4": "-N 3 -V 4",
        "v4.1": "-N 3 -V 4 -N 4.0",
    }
    END_GRACE = """
        for switch in nfsd/v4_end_grace lockd/nlm_end_grace; do
            echo Y 2>/dev/null >/proc/fs/$switch || true
        done
    """

    @property
    def remembers_clients(self):
        """Debian 11 has no nfsdcld, and its kernel's other ways do not work in a namespace."""
        return self.guest.exists("/usr/sbin/nfsdcld")

    @property
    def daemons(self):
        helpers = {
            "triton1": "rpc.mountd -p 1892 -N 4",
            "default": f"rpc.statd --no-notify; {TRACKER}; rpc.mountd",
        }.get(self.flavour, f"{TRACKER}; rpc.mountd -N 2 -N 3")
        return (
            "mkdir nfsdcld /run/rpc_pipefs; : >etab; : >rmtab\n"
            "mount -t nfsd nfsd /proc/fs/nfsd\n"
            f"mount -t rpc_pipefs pipes /run/rpc_pipefs\n{helpers}"
        )

    def export_script(self, export):
        options = f"rw,insecure,no_root_squash,no_subtree_check,fsid={export.fsid},{export.options}"
        return "; ".join(
            shlex.join(["exportfs", "-io", f"{options.rstrip(',')},{more}".rstrip(","), client])
            for client, more in self._clients(export).items()
        )

    def withdraw(self, export):
        self.run(["exportfs", "-u", *self._clients(export)])

    def _clients(self, export):
        return {f"{who}:{export.path}": more for who, more in [("*", ""), *export.restrictions]}

    def clear_script(self):
        return f"exportfs -ua\n{self.END_GRACE}\necho 0 >/proc/fs/nfsd/threads\n"

    def stop(self):
        """Stops nfsd and lockd, which forget opens and locks. The address refuses connections."""
        # The guest's one lockd outlives any server, and would keep its locks.
        unlock = [
            f"echo {shlex.quote(e.path)} >/proc/fs/nfsd/unlock_filesystem" for e in self.exports
        ]
        # A crash leaves statd's list of clients, without which there would be no grace period.
        keep, put_back = "cp -a /var/lib/nfs/sm /run", "cp -a /run/sm /var/lib/nfs; rm -r /run/sm"
        self.run("\n".join([keep, *unlock, "echo 0 >/proc/fs/nfsd/threads", put_back]))
        self.running = False

    def start(self, grace=True, lease=None):
        """With `grace`, as after a crash: tells version 3 clients, and waits for reclaims."""
        lease = lease or self._set_up[0]
        script = f"rpc.nfsd {self.VERSIONS[self.flavour]} -G {self.grace} -L {lease} 4\n"
        if self.flavour == "triton1":
            script += "for version in 1 3 4; do rpcinfo -d 100021 $version; done\n"
        elif grace:
            script += "sm-notify -f -m 1\n"
        self.run(script + ("" if grace else self.END_GRACE), lasting=True)
        self.running = True


class Program(Server):
    """A server that is one process, which runs while there is something to export."""

    process = None

    def add(self, export):
        super().add(export)
        self.withdraw(None)
        return export

    def withdraw(self, _):
        if self.running:
            self.stop()
            self.start(grace=False)

    def stall(self, delay=None):
        """Its host goes on acknowledging packets."""
        self.process.signal(signal.SIGSTOP)

    def wake(self):
        self.process.signal(signal.SIGCONT)

    def restore(self):
        super().restore()
        if self.process:
            self.wake()

    def stop(self):
        if self.process:
            self.process.kill()
        self.process, self.running = None, False

    def start(self, grace=True):
        self.process, self.running = None, True
        if self.exports:
            command, ready = self.launch(grace)
            self.process = process = self.namespace.spawn(command, lasting=True)
            wait_until(lambda: ready in process.output(), process.output)

    def clear_script(self):
        self.stop()
        return "rm -rf /var/lib/nfs/ganesha /var/lib/nfs/sm*/*\n"


class Ganesha(Program):
    daemons = "rpc.statd --no-notify"
    grace_period = GRACE  # which it ends early, once every client has reclaimed

    def renumber(self):
        """On version 4 too, where Triton's fsid stays."""
        for export in self.exports:
            export.fsid = next(serial_numbers)

    def start(self, grace=True):
        super().start(grace)
        self.has_frozen_locks = grace
        # Debian 13's can spin for good after a datagram. Its statd needs UDP, but mounts do not.
        if self.process and "trixie" in self.guest.read("/etc/os-release"):
            script = "for v in 1 3; do for t in udp udp6; do rpcinfo -dT $t 100005 $v; done; done"
            self.run(script, check=False)
        if grace:
            self.run("sm-notify -f -m 1", lasting=True)

    def is_in_grace(self):
        log = self.process.output()
        return "Now IN GRACE" in log and "Now NOT IN GRACE" not in log

    def launch(self, grace):
        exports = "".join(
            f"""EXPORT {{
                Export_Id = {e.number}; Filesystem_Id = {e.fsid}.0;
                Path = "{e.path}"; Pseudo = "{e.path}";
                Access_Type = RW; Squash = No_Root_Squash; SecType = sys; Protocols = 3, 4;
                Attr_Expiration_Time = 0; {e.options}
                FSAL {{ Name = VFS; }}
            }}\n"""
            for e in self.exports
        )
        settings = f"""
            NFS_CORE_PARAM {{ Protocols = 3, 4; Enable_RQUOTA = false; }}
            NFS_KRB5 {{ Active_krb5 = false; }}
            MDCACHE {{ Dir_Chunk = 0; }}
            NFSV4 {{
                Lease_Lifetime = {self.lease}; Grace_Period = {self.grace_period};
                Graceless = {str(not grace).lower()};
            }}
            {exports}"""
        self.guest.write(f"/proc/{self.namespace.pid}/root/run/ganesha.conf", settings)
        command = "ganesha.nfsd -F -f /run/ganesha.conf -L STDERR -p /run/ganesha.pid"
        return f"mkdir -p /var/lib/nfs/ganesha /run/ganesha; exec {command}", "SERVER INITIALIZED"


class SdcNfs(Program):
    """Its fsid is new at every start, and its handles outlast a migration."""

    def renumber(self):
        pass

    def launch(self, _):
        database = f"{self.exports[0].disk}.handles"
        return ["exec", "python3", "-SI", "/opt/lab/tests/standins/nfs.py", database], "serving"


class Rclone(Program):
    """Its handles are hashes of paths, so any two of them agree."""

    def launch(self, _):
        folder = shlex.quote(self.exports[0].path)
        return f"cd /opt/lab; exec python3 -Sm tests.standins.rclone {folder}", "serving"


FLAVOURS = {
    **dict.fromkeys(Linux.VERSIONS, Linux),
    "ganesha": Ganesha,
    "sdc-nfs": SdcNfs,
    "rclone": Rclone,
}
