"""A booted guest with its servers: what a test gets as `lab`."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

from tests.lab.daemon import Daemon
from tests.lab.guest import Guest
from tests.lab.machine import Machine
from tests.lab.names import Dns
from tests.lab.network import Network
from tests.lab.reset import reset
from tests.lab.servers import FLAVOURS
from tests.lab.waiting import wait_until
from tests.lab.writer import Writer
from tests.standins.metadata import MetadataHost

BOOT_TIMEOUT = 240
EVENTS = "/var/lib/guestinit/events.jsonl"
# SIGINT to init is Ctrl-Alt-Del, a clean reboot under systemd and sysvinit alike.
REBOOT = "kill -INT 1"

WAITING = """for stack in $(grep -lE 'nfs|lockd' /proc/[0-9]*/stack || true); do
    grep -qE 'svc_recv|callback_svc' $stack || head -v -n 12 ${stack%stack}comm $stack || true
done"""


class Lab(Guest):
    wait_until = staticmethod(wait_until)

    def __init__(self, image, processors=2):
        self.machine = Machine(image, processors)
        super().__init__(self.machine)
        self.network = Network(self)
        self.dns = Dns(self.network)
        self.daemon = Daemon(self)
        self.wait_for = self.daemon.wait_for
        self.metadata = MetadataHost()
        self.servers = []  # those that the current test has
        self.spoiled = False  # set it after a change that a reset doesn't undo
        self._spare_servers = []
        try:
            self._bring_up(dns=True)
            self.wait_for_init()
            self.run("rm /run/lab/hold")
            self.mounts_at_boot = {(path, kind) for path, kind, _ in self.mount_table()}
        except BaseException:
            self.close()
            raise

    def server(self, flavour=None, address=None, subnet="main"):
        """An NFS server with one address and no exports. See `servers.FLAVOURS`."""
        flavour = flavour or os.environ.get("GUESTINIT_LAB_SERVER") or "default"
        server = next((spare for spare in self._spare_servers if spare.flavour == flavour), None)
        if server:
            self._spare_servers.remove(server)
        else:
            server = FLAVOURS[flavour](self.network, flavour)
            server.power_on()
        self.servers.append(server)
        server.add_address(address, subnet)
        return server

    def mount(self, source, mountpoint, options="defaults"):
        """A stock mount, which guestinit has no part in."""
        self.run(["mount", "-t", "nfs", "-o", f"{options},X-mount.mkdir", source, mountpoint])

    def mounts(self):
        """The NFS mounts: {mountpoint: {option: value}}. This contacts no server."""
        return {
            path: dict(option.partition("=")[::2] for option in options.split(","))
            for path, kind, options in self.mount_table()
            if kind in ("nfs", "nfs4")
        }

    def writer(self, mountpoint, **options):
        return Writer(self, mountpoint, **options)

    def configure(self, toml, name="config.toml"):
        self.write(f"/etc/guestinit/{name}", toml)

    def publish(self, *volumes, key="guestinit:volumes"):
        """Sets a volume list in the metadata. Each volume is a dict."""
        self.metadata.values[key] = json.dumps(volumes)

    def guestinit(self, *arguments, check=False, timeout=120):
        return self.run(["guestinit", *arguments], check=check, timeout=timeout)

    def status(self):
        result = self.guestinit("status", "--json")
        assert result.returncode in (0, 3), result
        return json.loads(result.stdout)

    def events(self):
        return list(map(json.loads, (self.read(EVENTS) or "").splitlines()))

    def reboot(self, hard=False, wait=True, timeout=BOOT_TIMEOUT):
        """Keeps the root disk, the metadata, DNS and this test's servers with their data.

        They are back before the guest's network counts as up. `hard` skips the shutdown.
        Without `wait`, it returns while init is still starting services.
        """
        exports = [export for server in self.servers for export in server.exports]
        for export in exports:  # from now on, what is synced must outlive the guest
            export.server.run(["mount", "-o", "remount,barrier", export.path])
        self.run(["sync", "--file-system", *(export.on_disk() for export in exports), "/"])
        self.spawn("sleep 0.2; " + ("echo b >/proc/sysrq-trigger" if hard else REBOOT))
        self.machine.wait_for_power_off(timeout)
        self._spare_servers.clear()
        self._bring_up(dns=self.dns.process is not None)
        if wait:
            self.wait_for_init(timeout)

    def wait_for_init(self, timeout=BOOT_TIMEOUT):
        self.run(
            """
            case $(readlink /sbin/init) in *systemd) ;; *) exit ;; esac
            until [ -S /run/systemd/private ]; do sleep 0.2; done
            systemctl is-system-running --wait
            """,
            check=False,
            timeout=timeout,
        )

    def reset(self):
        reset(self)
        self._spare_servers += self.servers
        self.servers = []
        self.metadata.close()
        self.metadata = MetadataHost()
        self.metadata.serve(self.machine.connect_serial())

    def evidence(self):
        """What to show beside a failure."""
        return {
            "guestinit's journal": self.daemon.log(),
            "guestinit's status": json.dumps(self.daemon.published()),
            "NFS mounts": self.run("grep ' nfs4\\? ' /proc/mounts", check=False).stdout,
            "connections": self.run("ss -tanoi; conntrack -L -p tcp", check=False).stdout,
            "firewall": self.run("nft list ruleset", check=False).stdout,
            "dmesg": self.run("dmesg | tail -n 25").stdout,
            "processes that wait for NFS": self.run(WAITING, check=False).stdout,
        }

    def close(self):
        self.metadata.close()
        self.machine.close()

    def _bring_up(self, dns):
        self.machine.power_on(BOOT_TIMEOUT)
        self.metadata.serve(self.machine.connect_serial())
        self.network.start()
        with ThreadPoolExecutor() as pool:
            jobs = [pool.submit(server.power_on) for server in self.servers]
            if dns:
                self.dns.start()
            for job in jobs:
                job.result()
        self.run("echo >/run/lab/network-up", timeout=BOOT_TIMEOUT)
