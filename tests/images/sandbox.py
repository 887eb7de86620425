"""A throwaway copy of a stock tree, in mount and network namespaces of its own."""

import subprocess
import textwrap
from pathlib import Path

from tests.images.built import CHECKOUT, DIST


class Sandbox:
    """dist/ is at /dist inside. The namespaces have no way to any network."""

    def __init__(self, tree, folder):
        recipe = [CHECKOUT / "images/root.sh", tree]
        stock = subprocess.run(recipe, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
        self.folder = folder / tree
        self.folder.mkdir()
        self.root = self.folder / "root"
        holder = ["unshare", "--mount", "--net", "sh", "-c", "echo; exec cat"]
        self._holder = subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._holder.stdout.readline()
        self.enter = ["nsenter", "--target", str(self._holder.pid), "--mount", "--net"]
        self.outside(f"""
            mount -t tmpfs scratch {self.folder}
            cd {self.folder}
            mkdir root upper work
            mount -t overlay -o lowerdir={stock},upperdir=upper,workdir=work overlay root
            mount --mkdir --bind -o ro {DIST} root/dist
            ip link set lo up
        """)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._holder.communicate()

    def path(self, path):
        """How this process reaches a file of the tree."""
        return Path(f"/proc/{self._holder.pid}/root{self.root}{path}")

    def write(self, path, text, mode=0o755):
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).write_text(text)
        self.path(path).chmod(mode)

    def stand_in(self, *names, script=""):
        """Programs that note their arguments, for `calls`."""
        for name in names:
            text = f'#!/bin/sh\necho {name} "$@" >>/tmp/calls\n{script}\n'
            self.write(f"/usr/local/sbin/{name}", text)

    def calls(self):
        return self.inside("touch /tmp/calls; cat /tmp/calls; rm /tmp/calls").stdout.splitlines()

    def outside(self, script, status=0):
        """Runs in the namespaces, with the host's programs."""
        return self._run([], script, status)

    def inside(self, script, status=0):
        return self._run([CHECKOUT / "images/enter.sh", self.root], script, status)

    def _run(self, prefix, script, status):
        argv = [*self.enter, *prefix, "sh", "-ec", textwrap.dedent(script)]
        result = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert result.returncode == status, f"{script}\n{result.stdout}{result.stderr}"
        return result
