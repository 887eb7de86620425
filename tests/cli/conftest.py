import contextlib
import json
import os
import pty
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.isolation import ISOLATED, SETTINGS
from tests.standins.metadata import MetadataHost

METRICS = '[metrics]\nfile = "guestinit.prom"\n'
# Mountpoints are made and sealed on a file system that ends with the command.
ON_SCRATCH = ["sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"']


class Guest:
    """The real command, as root in namespaces with no network: every server is dead."""

    def __init__(self, folder, metadata):
        self.folder, self.metadata = folder, metadata
        self.config = folder / "config.toml"
        self.config.write_text(SETTINGS.format(folder=folder) + METRICS)
        (folder / "mnt").mkdir()
        (folder / "hosts").touch()
        metadata.serve_unix(folder / "metadata")

    def volume(self, name, host="192.0.2.10", **fields):
        place = f"{self.folder}/mnt/{name}"
        return {"name": name, "nfsvolume": f"{host}:/{name}", "mountpoint": place, **fields}

    def publish(self, *volumes):
        self.metadata.values["guestinit:volumes"] = json.dumps(volumes)

    def argv(self, line, under=()):
        command = [sys.executable, "-m", "guestinit", "--config", self.config, *line.split()]
        return [*ISOLATED, *ON_SCRATCH, self.folder / "mnt", *under, *command]

    def run(self, line, expect=0, under=(), **options):
        options = {"input": "", "stdout": subprocess.PIPE, **options}
        done = subprocess.run(self.argv(line, under), stderr=subprocess.PIPE, text=True, **options)
        assert done.returncode in ((0, 3) if expect is None else (expect,)), (
            f"{done.stdout}{done.stderr}"
        )
        assert "Traceback" not in done.stderr and "internal error" not in done.stderr
        assert "\x1b" not in f"{done.stdout}{done.stderr}"
        return done

    def json(self, line, expect=0):
        return json.loads(self.run(f"{line} --json", expect).stdout)

    def on_terminal(self, line, **environment):
        ours, theirs = pty.openpty()
        environment = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **environment}
        process = subprocess.Popen(self.argv(line), stdout=theirs, stderr=theirs, env=environment)
        os.close(theirs)
        shown = b""
        with process, open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(4096):
                shown += chunk
        return shown.decode()

    @contextlib.contextmanager
    def started(self, line, **options):
        with subprocess.Popen(self.argv(line), text=True, **options) as process:
            try:
                yield process
            finally:
                process.kill()

    def status_when(self, condition):
        deadline = time.monotonic() + 60
        while True:
            report = json.loads(
                subprocess.run(self.argv("status --json"), capture_output=True).stdout
            )
            if condition(report):
                return report
            assert time.monotonic() < deadline, report
            time.sleep(0.1)


@pytest.fixture
def guest():
    if subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("needs root or user namespaces")
    # Not tmp_path, which is too long for a socket and closed to other users.
    with tempfile.TemporaryDirectory() as folder, MetadataHost() as metadata:
        os.chmod(folder, 0o755)
        yield Guest(Path(folder), metadata)
