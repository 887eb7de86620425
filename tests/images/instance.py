"""The KVM image, booted from its own disk, and reached over SSH with a key from its metadata."""

import json
import socket
import subprocess
import time
import uuid

from tests.images.built import CHECKOUT, DISK
from tests.images.site import GATEWAY
from tests.lab.channel import Channel
from tests.lab.daemon import Daemon
from tests.lab.guest import Guest
from tests.lab.machine import new_console_log
from tests.lab.waiting import LabError, say, wait_until
from tests.standins.metadata import MetadataHost

BOOT_TIMEOUT = 240
FOR_EMULATION = "norandmaps mitigations=off nokaslr no_timer_check tsc=reliable cryptomgr.notests"
UEFI = ["-bios", "/usr/share/ovmf/OVMF.fd"]


def copy_disk(source, target):
    subprocess.run(["cp", "--sparse=always", source, target], check=True)
    return target


def new_disk(path):
    """The built disk, a little larger. Its one change is to the kernel's options, for speed."""
    copy_disk(DISK, path)
    subprocess.run(["truncate", "--size=+1G", path], check=True)
    table = json.loads(subprocess.check_output(["sfdisk", "--json", path]))["partitiontable"]
    options = f"loop,offset={table['partitions'][-1]['start'] * 512}"
    script = f"""
        mount -o {options} {path} /mnt
        sed -i '/^linux/s/$/ {FOR_EMULATION}/' /mnt/boot/grub/grub.cfg
        umount /mnt
    """
    subprocess.run(["unshare", "--mount", "sh", "-ec", script], check=True)
    return path


class Host(MetadataHost):
    refused = ()  # prefixes of the keys that get FAILURE

    def _get(self, key, reply):
        if key.decode().startswith(self.refused):
            return reply(b"FAILURE", b"Unable to load metadata")
        return super()._get(key, reply)


class Instance(Guest):
    """Its number gives it a UUID, a host name, an address and a key. Call with the lab's lock."""

    def __init__(self, site, disk, number, firmware=()):
        super().__init__(self)
        self.site, self.disk, self.firmware = site, disk, firmware
        self.uuid = uuid.uuid5(uuid.NAMESPACE_DNS, f"guest{number}.example.test")
        self.address, self.mac = f"192.0.2.{10 + number}", f"02:00:00:00:00:{number:02}"
        self.key = disk.with_name(f"key{number}")
        if not self.key.exists():
            subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", self.key], check=True)
        nic = {"interface": "net0", "mac": self.mac, "primary": True}
        self.metadata = Host(
            {
                "sdc:uuid": str(self.uuid),
                "sdc:hostname": f"guest{number}",
                "sdc:nics": json.dumps(
                    [{**nic, "ips": [f"{self.address}/24"], "gateways": [GATEWAY]}]
                ),
                "sdc:resolvers": json.dumps([GATEWAY]),
                "sdc:routes": "[]",
                "root_authorized_keys": self.key.with_suffix(".pub").read_text(),
            }
        )
        self.daemon = Daemon(self)
        self.console = new_console_log()
        self._process = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.metadata.close()
        if self._process:
            self._process.kill()
            self._process.wait()

    def call(self, *arguments, **options):
        return self._channel.call(*arguments, **options)

    def publish(self, export="data"):
        source = f"{self.site.address}:/exports/{export}"
        volume = {"name": "data", "nfsvolume": source, "mountpoint": "/mnt/data"}
        self.metadata.values["guestinit:volumes"] = json.dumps([volume])

    def boot(self):
        """Returns once init has finished."""
        started, seen = time.monotonic(), len(self._console())
        self._power_on()

        def booted():
            if self._process.poll() is not None:
                raise LabError(f"QEMU ended; see {self.console}")
            return b" login: " in self._console()[seen:]

        wait_until(booted, f"a login prompt; see {self.console}", BOOT_TIMEOUT, every=0.5)
        say(f"booted in {time.monotonic() - started:.0f} s")
        wait_until(self._start_listener, f"SSH; see {self.console}", every=1)
        wait_until(lambda: self._channel.listening, "the listener")
        self.run("systemctl is-system-running --wait", check=False, timeout=BOOT_TIMEOUT)

    def shut_down(self, timeout=BOOT_TIMEOUT):
        started = time.monotonic()
        self.spawn("sleep 0.2; systemctl poweroff")
        ended = f"the guest to shut down; see {self.console}"
        wait_until(lambda: self._process.poll() is not None, ended, timeout)
        say(f"shut down in {time.monotonic() - started:.0f} s")

    def failed_units(self):
        lines = self.run("systemctl --failed --plain --no-legend").stdout.splitlines()
        return [line.split()[0] for line in lines]

    def _console(self):
        return self.console.read_bytes() if self.console.exists() else b""

    def _power_on(self):
        (metadata, serial), (channel, port) = socket.socketpair(), socket.socketpair()
        argv = [
            *(*self.site.enter, "setpriv", "--pdeathsig", "KILL", "qemu-system-x86_64"),
            *("-nodefaults", "-no-user-config", "-display", "none", "-vga", "std", "-no-reboot"),
            *("-accel", "tcg", "-cpu", "qemu64,+rdrand", "-smp", "2", "-m", "1024", *self.firmware),
            *("-uuid", str(self.uuid), "-smbios", "type=1,manufacturer=Joyent,product=SmartDC HVM"),
            *("-drive", f"if=virtio,format=raw,cache=unsafe,file={self.disk}"),
            *("-netdev", "tap,id=net,ifname=tap0,script=no,downscript=no"),
            *("-device", f"virtio-net-pci,netdev=net,mac={self.mac},romfile="),
            *("-chardev", f"file,id=console,append=on,path={self.console}"),
            *("-chardev", f"socket,id=metadata,fd={serial.fileno()}"),
            *("-serial", "chardev:console", "-serial", "chardev:metadata"),
            *("-chardev", f"socket,id=lab,fd={port.fileno()}"),
            *("-device", "virtio-serial-pci,max_ports=2", "-device", "virtserialport,chardev=lab"),
        ]
        with serial, port:
            sockets = [serial.fileno(), port.fileno()]
            self._process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, pass_fds=sockets)
        self.metadata.serve(metadata)
        self._channel = Channel(channel)

    def _start_listener(self):
        programs = ["tests/lab/inside/listener.py", "tests/lab/inside/writer.py"]
        script = f"""
            mkdir -p /opt/lab /run/lab && tar -x -m -C /opt/lab || exit
            setsid -f python3 -SI /opt/lab/{programs[0]} </dev/null >/dev/console 2>&1
        """
        options = ["BatchMode=yes", "StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null"]
        options += ["IdentitiesOnly=yes", "ConnectTimeout=30", "LogLevel=error"]
        ssh = ["ssh", "-F", "none", "-i", self.key, *(f"-o{option}" for option in options)]
        argv = [*self.site.enter, *ssh, f"root@{self.address}", script]
        archive = subprocess.check_output(["tar", "-c", "-C", CHECKOUT, *programs])
        return subprocess.run(argv, input=archive, timeout=90).returncode == 0
