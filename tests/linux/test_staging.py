"""A mount under a user's folder, made for real in a namespace, with a folder for the volume."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from guestinit.config import FollowSettings
from guestinit.model import Mount, MountTable, Wanted
from guestinit.volumes import wanted
from tests.isolation import ISOLATED
from tests.lab.waiting import wait_until

AGENT = """
import os, sys
from pathlib import Path
from guestinit.linux import libc, mounting
from guestinit.model import Offer, Volume
if "old" in sys.argv:
    libc._OPEN_TREE = 100_000  # no such system call
volume = Volume("data", "127.0.0.1", "/data", f"{os.getcwd()}/hers/way/data")
mounting.mount(volume, "127.0.0.1", Offer(3), Path("staging").resolve())
"""
MOUNT_NFS = """#!/bin/sh -e
cd {folder}
mount --bind -o nosuid volume "$2"
{then}
"""


class Host:
    """A mount namespace that outlives each agent."""

    def __init__(self, folder, keeper):
        self.folder, self._keeper = folder, keeper

    def program(self, name, text):
        (self.folder / "bin" / name).write_text(text)
        (self.folder / "bin" / name).chmod(0o755)

    def start(self, *arguments, then=""):
        self.program("mount.nfs", MOUNT_NFS.format(folder=self.folder, then=then))
        environment = {**os.environ, "PATH": f"{self.folder}/bin:{os.environ['PATH']}"}
        environment["PYTHONPATH"] += f":{Path(__file__).parents[2]}"
        argv = self.entering(sys.executable, "-c", AGENT, *arguments)
        return subprocess.Popen(argv, env=environment)

    def entering(self, *argv):
        there = ["nsenter", f"--target={self._keeper.pid}", "--mount", "--net"]
        return [*there, "env", f"--chdir={self.folder}", *argv]

    def mounts(self):
        rows = map(str.split, Path(f"/proc/{self._keeper.pid}/mountinfo").read_text().splitlines())
        inside = (row for row in rows if row[4].startswith(f"{self.folder}/"))
        return {os.path.relpath(row[4], self.folder): row[5].split(",") for row in inside}


@pytest.fixture(params=["shared", "private"])
def host(request, tmp_path):
    if os.geteuid() or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs root, and namespaces")
    for name in ("bin", "volume", "hers/way/data", "precious/data"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "volume/file").touch()
    (tmp_path / "hers").chmod(0o777)
    script = f"mount --make-r{request.param} / && echo ready && exec cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*ISOLATED, "sh", "-c", script], **pipes) as keeper:
        assert keeper.stdout.readline() == b"ready\n"
        host = Host(tmp_path, keeper)
        host.program("start-statd", f"#!/bin/sh\nreadlink /proc/self/ns/mnt >{tmp_path}/statd")
        yield host


@pytest.mark.parametrize("kernel", ["new", "old"])
def test_the_volume_ends_up_on_its_mountpoint_alone_with_its_options(host, kernel):
    assert host.start(kernel).wait() == 0
    assert list(host.mounts()) == ["hers/way/data"] and "nosuid" in host.mounts()["hers/way/data"]
    assert subprocess.check_output(host.entering("ls", "hers/way/data")) == b"file\n"
    assert os.listdir(host.folder / "staging") == []
    ours = subprocess.check_output(host.entering("readlink", "/proc/self/ns/mnt"))
    assert (host.folder / "statd").read_bytes() == ours


@pytest.mark.parametrize("kernel", ["new", "old"])
def test_a_symlink_that_is_swapped_in_meanwhile_leads_it_nowhere(host, kernel):
    assert host.start(kernel, then="mv hers/way hers/gone; ln -s ../precious hers/way").wait() == 1
    assert (host.folder / "hers/gone").exists() and host.mounts() == {}


def test_nobody_sees_it_in_staging_before_a_kill_or_after(host):
    with host.start(then="touch mounted; exec sleep 600") as agent:
        try:
            wait_until((host.folder / "mounted").exists)
            assert host.mounts() == {}
        finally:
            agent.kill()
    subprocess.run(host.entering("rm", "-r", "staging"), check=True)
    assert (host.mounts(), os.listdir(host.folder / "volume")) == ({}, ["file"])


def test_a_staged_mount_is_not_followed_as_somebody_elses(agent):
    stage, config = f"{agent.brand.staging}/7-abc", agent.brand.config
    places = [(stage, ""), (f"/proc/8/root{stage}", "4026"), ("/proc/9/root/data", "4027")]
    mounts = [
        Mount(path, "/data", "192.0.2.1", f"0:{number}", host="files.test", namespace=namespace)
        for number, (path, namespace) in enumerate(places)
    ]
    config, claims = config._replace(follow=FollowSettings(True)), SimpleNamespace(by_path={})
    found = wanted.complete(config, agent.brand, Wanted(), MountTable(tuple(mounts)), claims)
    assert [volume.mountpoint for volume in found.volumes] == ["/proc/9/root/data"]
