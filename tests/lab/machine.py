"""One QEMU process, and the locks that keep this host to two of them."""

import contextlib
import fcntl
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from tests.lab import payload
from tests.lab.channel import Channel
from tests.lab.image import cache_folder
from tests.lab.waiting import LabError, say, wait_until

UUID = "7d0c5f4e-3a52-4c1b-9d3e-6b1f0a8c2e47"
KERNEL_OPTIONS = (
    "console=ttyS0 root=/dev/nvme0n1 rootwait rw init=/lab-init panic=-1 mitigations=off "
    "loglevel=4 audit=0 no_timer_check tsc=reliable cryptomgr.notests init_on_alloc=0 nokaslr "
    # With fixed addresses, emulation translates a library once and not for every process.
    "norandmaps systemd.show_status=yes systemd.log_color=no SYSTEMD_COLORS=0 "
    # Accounting and checks that nothing here reads, and flushes that QEMU would ignore.
    "psi=0 cgroup.memory=nokmem,nosocket hardened_usercopy=off randomize_kstack_offset=off "
    "rootflags=nobarrier "
    # Every listing of sockets walks this table.
    "thash_entries=1024 "
    # Under emulation the kernel sometimes locks up. A panic ends QEMU, so nobody waits for it.
    "softlockup_panic=1"
)
KEPT_CONSOLES = 40
SLOTS = ("/tmp/guestinit-lab.lock", "/tmp/guestinit-lab-2.lock")  # one for each guest
QUEUE = "/tmp/guestinit-lab-queue.lock"


def lock_file(path):
    # Read-only and never created twice, so that every user of the host can take it.
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o644))
    return open(path)


def try_lock(file):
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


@contextlib.contextmanager
def host_lock(alone=False):
    """Takes a free slot or, for timing, all of them."""
    with contextlib.ExitStack() as stack:
        slots = [stack.enter_context(lock_file(path)) for path in SLOTS]
        has_room = all if alone else any
        with lock_file(QUEUE) as queue:
            fcntl.flock(queue, fcntl.LOCK_EX)
            if not has_room(map(try_lock, slots)):
                say("other labs are running on this host; waiting for them")
            while not has_room(map(try_lock, slots)):
                time.sleep(0.5)
        yield


def share_of_processors():
    """For a guest beside another. With more than the host can run at once, one processor spins
    while it waits for another that is not running."""
    if forced := os.environ.get("GUESTINIT_LAB_CPUS"):
        if forced not in ("1", "2"):
            raise LabError(f"GUESTINIT_LAB_CPUS must be 1 or 2, not {forced!r}")
        return int(forced)
    return 2 if len(os.sched_getaffinity(0)) >= 2 * len(SLOTS) else 1


def qemu(image, accelerator, processors=2):
    processor = "host" if accelerator == "kvm" else "qemu64,+rdrand"
    return [
        *("setpriv", "--pdeathsig", "KILL", "qemu-system-x86_64"),
        *("-nodefaults", "-no-user-config", "-display", "none", "-nic", "none"),
        *("-accel", accelerator, "-cpu", processor, "-smp", str(processors), "-m", "1536"),
        *("-kernel", image / "vmlinuz"),
    ]


def choose_accelerator(image):
    """/dev/kvm can exist and not work, so a kernel has to boot under it, once for each image."""
    if forced := os.environ.get("GUESTINIT_LAB_ACCEL"):
        return forced
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return "tcg"
    verdict = image / "accelerator"
    if not verdict.exists():
        probe = ["-no-reboot", "-serial", "stdio", "-append", "console=ttyS0 quiet panic=-1"]
        try:
            output = subprocess.run(
                qemu(image, "kvm") + probe, stdin=subprocess.DEVNULL, capture_output=True, timeout=8
            ).stdout
        except subprocess.TimeoutExpired:
            output = b""
        # With no disk, a kernel that works gets as far as looking for one.
        verdict.write_text("kvm" if b"Unable to mount root" in output else "tcg")
    return verdict.read_text()


def new_console_log():
    folder = cache_folder() / "consoles"
    folder.mkdir(exist_ok=True)
    for old in sorted(folder.iterdir())[:-KEPT_CONSOLES]:
        old.unlink(missing_ok=True)
    return folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"


def newest_console():
    return max((cache_folder() / "consoles").glob(f"*-{os.getpid()}.log"), default=None)


class Machine:
    """Power it on from the main thread: QEMU is killed when the thread that started it ends."""

    def __init__(self, image, processors=2):
        self.processors = processors
        self.accelerator = choose_accelerator(image)
        self.console_log = new_console_log()
        self._folder = Path(tempfile.mkdtemp(prefix="guestinit-lab-"))
        self.uuid = UUID
        self._image = image
        self._payload = payload.pack(image, self._folder)
        self._disk = self._folder / "root.qcow2"
        backing = ["-F", "raw", "-b", image / "root.img"]
        subprocess.run(["qemu-img", "create", "-qf", "qcow2", *backing, self._disk], check=True)
        self._process = None

    def call(self, *arguments, **options):
        return self._channel.call(*arguments, **options)

    def power_on(self, timeout):
        """From Linux 6.11 the two disks race for the first name, and the wrong one may win."""
        for _ in range(5):
            logged = len(self.console()) if self.console_log.exists() else 0
            try:
                return self._boot(timeout)
            except LabError:
                if "Unable to mount root fs" not in self.console()[logged:]:
                    raise
        raise LabError(f"the guest finds no root disk; see {self.console_log}")

    def _boot(self, timeout):
        """Each boot is a new QEMU, since one that resets itself sometimes hangs."""
        ours, theirs = socket.socketpair()
        devices = [
            *("-append", KERNEL_OPTIONS, "-uuid", self.uuid, "-no-reboot"),
            *("-smbios", "type=1,manufacturer=Joyent,product=SmartDC HVM"),
            *("-drive", f"id=root,if=none,format=qcow2,cache=unsafe,file={self._disk}"),
            *("-drive", f"id=payload,if=none,format=raw,file={self._payload}"),
            *("-device", "nvme,serial=lab"),
            *("-device", "nvme-ns,drive=root", "-device", "nvme-ns,drive=payload"),
            *("-chardev", f"file,id=console,append=on,path={self.console_log}"),
            *("-serial", "chardev:console"),
            *("-serial", f"unix:{self._folder}/ttyS1,server=on,wait=off"),
            *("-chardev", f"socket,id=lab,fd={theirs.fileno()}"),
            *("-device", "virtio-serial-pci,max_ports=2", "-device", "virtserialport,chardev=lab"),
        ]
        with theirs:
            self._process = subprocess.Popen(
                qemu(self._image, self.accelerator, self.processors) + devices,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._channel = Channel(ours)

        def booted():
            if self._process.poll() is not None:
                raise LabError(f"QEMU ended; see {self.console_log}")
            return self._channel.listening

        wait_until(booted, f"the guest to boot; see {self.console_log}", timeout, every=0.02)

    def wait_for_power_off(self, timeout):
        what = f"the guest to shut down; see {self.console_log}"
        wait_until(lambda: self._process.poll() is not None, what, timeout)

    def connect_serial(self):
        """A socket to the guest's ttyS1. QEMU takes one at a time."""
        sock = socket.socket(socket.AF_UNIX)
        sock.connect(str(self._folder / "ttyS1"))
        return sock

    def console(self):
        return self.console_log.read_text(errors="replace")

    def close(self):
        if self._process:
            self._process.kill()
            self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
