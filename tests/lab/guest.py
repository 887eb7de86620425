"""Commands, processes and files in the guest."""

import base64
import itertools
import re
import shlex
import signal
import textwrap
from dataclasses import dataclass

from tests.lab.waiting import LabError, wait_until


@dataclass(frozen=True)
class Result:
    returncode: int
    stdout: str
    stderr: str


@dataclass(frozen=True)
class Process:
    guest: "Guest"
    pid: int
    log: str

    def output(self):
        return self.guest.read(self.log)

    def running(self):
        return self.guest.exists(f"/proc/{self.pid}")

    def signal(self, number):
        self.guest.call("send_signal", self.pid, number)

    def wait(self, timeout=60):
        wait_until(lambda: not self.running(), f"process {self.pid} to end", timeout, every=0.03)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.wait()


def script(command):
    return textwrap.dedent(command) if isinstance(command, str) else shlex.join(map(str, command))


def launcher(command):
    """What the listener starts. Words after `exec` need no shell."""
    return [str(word) for word in command[1:]] if command[:1] == ["exec"] else script(command)


class Guest:
    """A command is a script for `sh -e`, or a list of words.

    Processes end with the test that started them, unless they are `lasting`.
    """

    def __init__(self, machine):
        self.call = machine.call
        self._originals = {}
        self._logs = itertools.count()

    def run(self, command, check=True, timeout=60, lasting=False):
        reply = self.call("run", launcher(command), timeout, lasting, timeout=timeout + 30)
        result = Result(*reply)
        output = f"{script(command)}\n{result.stdout}{result.stderr}"
        if result.returncode is None:
            raise TimeoutError(f"still running after {timeout} s: {output}")
        if check and result.returncode:
            raise LabError(f"exit status {result.returncode}: {output}")
        return result

    def spawn(self, command, lasting=False):
        log = f"/run/lab/{next(self._logs)}.log"
        return Process(self, self.call("spawn", launcher(command), log, lasting), log)

    def read_bytes(self, path, offset=0):
        """None if there is no such file."""
        data = self.call("read", str(path), offset)
        return None if data is None else base64.b64decode(data)

    def read(self, path):
        data = self.read_bytes(path)
        return None if data is None else data.decode(errors="replace")

    def write(self, path, data, mode=None):
        """Makes missing folders. A file under /etc, /usr or /opt is put back after the test."""
        path = str(path)
        if path.startswith(("/etc/", "/usr/", "/opt/")) and path not in self._originals:
            self._originals[path] = self.read_bytes(path)
        data = data.encode() if isinstance(data, str) else data
        self.call("write", path, base64.b64encode(data).decode(), mode)

    def exists(self, path):
        return self.call("lexists", str(path))

    def listdir(self, path):
        return sorted(self.call("listdir", str(path)))

    def now(self):
        """The guest's monotonic clock, which writers use too."""
        return self.call("monotonic")

    def mount_table(self):
        """(mountpoint, type, options) of each mount, oldest first. This contacts no server."""
        rows = [line.split(" ") for line in self.read("/proc/mounts").splitlines()]
        return [
            (re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path), kind, options)
            for _, path, kind, options, *_ in rows
        ]

    def restore_files(self):
        """Returns the paths that it put back."""
        originals = dict(self._originals)
        for path, data in originals.items():
            if data is None:
                self.run(["rm", "-f", path])
            else:
                self.write(path, data)
        self._originals.clear()
        return list(originals)
