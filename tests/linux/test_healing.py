"""Replacing a mount in place, on the real kernel, in namespaces, with a tmpfs for each server."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.isolation import ISOLATED

ALONE = [*ISOLATED, "--pid", "--fork", "--kill-child", "--mount-proc"]  # it sees no other process
AGENT = """
import os, sys
from pathlib import Path
from guestinit.errors import GuestinitError
from guestinit.linux import healing, libc, mountinfo
from guestinit.model import Mount, Offer, Renewal, Volume

here, told = os.getcwd(), dict(word.partition("=")[::2] for word in sys.argv[1:])
if "old" in told:
    libc._BENEATH = 1 << 30  # no such flag
def mount(renewal, old, stage):
    libc.mount(f"{here}/new", stage, flags=libc._MS_BIND)
    libc.set_propagation(stage, "private")
healing._mount = mount
if "kill" in told:
    unmount, agent = libc.unmount, os.getpid()
    def last(*arguments):
        if told["kill"] == "after":
            unmount(*arguments)
        os.kill(agent, 9), os._exit(1)
    libc.unmount = last
table = mountinfo.table(mountinfo.parse(Path("/proc/self/mountinfo").read_text().replace(
    "tmpfs files.test", "nfs files.test")), lambda line, mount: mount)
mounts = {os.path.relpath(mount.mountpoint): mount for mount in table.nfs}
volume = Volume("data", "files.test", "/data", f"{here}/data")
spared = (mounts[told["spare"]],) if "spare" in told else ()
renewal = Renewal(volume, mounts["data"], "files.test", Offer(3), spared, "dead" in told)
try:
    healing.heal(Path("/proc"), Path(here, "staging"), renewal)
except GuestinitError as error:
    sys.exit(f"{type(error).__name__}: {error}")
"""
SERVERS = """
    mount -t tmpfs folder "$PWD"; cd "$PWD"; mount --make-{propagation} .
    mkdir data new bind box box/data box/sub; touch box/file
    for each in data new; do
        mount -t tmpfs -o nosuid files.test:/data $each
        mkdir $each/sub $each/sub/inner; echo $each | tee $each/which >$each/sub/which
    done
"""
CONTAINER = """
    mount -t tmpfs box box; mkdir box/data box/sub; touch box/file
    mount --bind -o noexec,noatime data box/data
    mount --bind -o ro data/sub box/sub
    mount --bind data/sub/which box/file
    umount data
"""


class Namespace:
    def __init__(self, folder, stack, under, script):
        self.folder, self._stack = folder, stack
        proc = os.open("/proc", os.O_RDONLY)  # where its id is the one that we know it by
        script = f"cd {folder}\n{script}\nread pid _ </dev/fd/{proc}/self/stat; echo $pid; exec cat"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [proc]}
        keeper = stack.enter_context(subprocess.Popen([*under, "bash", "-ec", script], **pipes))
        os.close(proc)
        self.pid = int(keeper.stdout.readline())
        self._entering = ["nsenter", f"--target={self.pid}", "--mount", "--net", "--pid"]

    def start(self, script, propagation="private", *more):
        unshare = ["unshare", "--mount", f"--propagation={propagation}", *more]
        return Namespace(self.folder, self._stack, [*self._entering, *unshare], script)

    def hold(self, path):
        return Namespace(self.folder, self._stack, self._entering, f"exec 9<{path}")

    def run(self, *argv):
        environment = {**os.environ}
        environment["PYTHONPATH"] += f":{Path(__file__).parents[2]}"
        argv = [*self._entering, "env", f"--chdir={self.folder}", *argv]
        return subprocess.run(argv, env=environment, capture_output=True, text=True)

    def sh(self, script):
        result = self.run("sh", "-ec", script)
        assert result.returncode == 0, result.stderr
        return result.stdout.split()

    def table(self):
        """Each mount's place, part, options and kinds of propagation."""
        rows = (row.split(" - ")[0].split() for row in self._mountinfo().splitlines())
        return sorted(
            (os.path.relpath(path, self.folder), root, flags, [tag[:6] for tag in tags])
            for _, _, _, root, path, flags, *tags in rows
            if path.startswith(str(self.folder))
        )

    def _mountinfo(self):
        return Path(f"/proc/{self.pid}/mountinfo").read_text()


@pytest.fixture(params=["shared", "private"])
def host(request, tmp_path):
    if os.geteuid() or subprocess.run([*ALONE, "true"]).returncode:
        pytest.skip("needs root, and namespaces")
    with ExitStack() as stack:
        yield Namespace(tmp_path, stack, ALONE, SERVERS.format(propagation=request.param))


@pytest.fixture(params=["new", "old"])
def heal(request, host):
    """With a kernel that can mount beneath, and one that cannot. Returns what the agent said."""
    return lambda *told: host.run(sys.executable, "-c", AGENT, request.param, *told).stderr


def test_every_view_is_replaced_as_it_was_and_one_unmount_leaves_nothing(host, heal):
    host.sh("mount --bind data/sub bind")
    container = host.start(CONTAINER)
    service = host.start("mount -o remount,bind,ro,nodev data", "slave")
    before = [each.table() for each in (host, container, service)]

    assert heal() == ""

    assert [each.table() for each in (host, container, service)] == before
    assert host.sh("cat data/which bind/which") == service.sh("cat data/which bind/which")
    assert container.sh("cat box/data/which box/sub/which box/file bind/which") == ["new"] * 4
    assert host.sh("cat data/which bind/which") == ["new"] * 2
    assert host.sh("umount data bind; find data bind staging -mindepth 1") == []


def test_a_busy_view_holds_all_back_until_its_files_are_dead(host, heal):
    container = host.start(CONTAINER)
    container.hold("box/sub/which")
    for _ in range(2):
        assert "BusyError" in (said := heal()) and "box/sub in the namespace of" in said
        assert host.sh("cat data/which") + container.sh("cat box/data/which") == ["data"] * 2
    assert heal("dead") == ""
    assert host.sh("cat data/which") + container.sh("cat box/sub/which") == ["new"] * 2


@pytest.mark.parametrize("step", ["before", "after"])
def test_a_kill_bares_nothing_and_the_next_attempt_finishes(host, heal, step):
    container = host.start(CONTAINER)
    before = [[row[:3] for row in each.table()] for each in (host, container)]
    for _ in range(2):
        heal("dead", f"kill={step}")
        assert host.sh("cat data/which")
        assert len(container.sh("cat box/data/which box/sub/which box/file")) == 3
    assert heal("dead") == ""
    assert container.sh("cat box/data/which box/sub/which box/file") == ["new"] * 3
    assert [[row[:3] for row in each.table()] for each in (host, container)] == before


def test_a_kill_leaves_the_volumes_own_mount_known_as_the_one_on_top(host, heal):
    before = host.table()
    heal("dead", "kill=before")
    assert (len(host.table()), host.sh("cat data/which")) == (len(before) + 1, ["data"])
    assert heal() == "" and host.sh("cat data/which") == ["new"]
    assert [row[:3] for row in host.table()] == [row[:3] for row in before]


def test_what_cannot_be_replaced_is_left_and_named(host, heal):
    container = host.start(CONTAINER + "mount -t tmpfs inner box/data/sub/inner")
    host.sh("rm -r new/sub; ln -s /etc new/sub")
    said = heal()
    assert "box/data/sub/inner is mounted in it" in said and "/sub is now a symlink" in said
    assert container.sh("cat box/data/which box/sub/which box/file") == ["data"] * 3
    assert host.sh("cat data/which") == ["new"]


def test_another_volumes_bind_and_a_users_own_namespace_are_spared(host, heal):
    host.sh("mount --bind data bind")
    users = host.start("", "private", "--user", "--map-root-user")
    assert heal("spare=bind") == ""
    assert host.sh("cat data/which bind/which") == ["new", "data"]
    assert users.sh("cat data/which") == ["data"]
