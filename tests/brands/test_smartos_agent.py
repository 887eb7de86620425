"""The whole program as a native zone runs it, in a Python stripped of what only Linux has."""

import ast
import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import guestinit
from guestinit.illumos import vfstab
from tests.standins import zone
from tests.standins.metadata import MetadataHost

LINUX_ONLY = {
    "os": "O_PATH O_TMPFILE O_NOATIME getxattr memfd_create pidfd_open eventfd sched_getaffinity",
    "select": "epoll POLLRDHUP",
    "socket": "AF_NETLINK SO_PEERCRED SO_MARK TCP_INFO TCP_USER_TIMEOUT",
    "threading": "get_native_id",
    "time": "CLOCK_BOOTTIME",
}
LINUX_PLACES = ("/sys/", "/proc/sys/", "/proc/net/", "/proc/uptime", "/proc/self/mount")
PROGRAM = f"""
import os, sys
from importlib import import_module
from pathlib import Path

os.uname = lambda: os.uname_result(["SunOS", "zone", "5.11", "joyent", "i86pc"])
for module, names in {LINUX_ONLY!r}.items():
    for name in names.split():
        if name != "get_native_id":  # Linux's own threading module needs it
            vars(import_module(module)).pop(name, None)

def refuse(event, arguments):
    if event == "open" and str(arguments[0]).startswith({LINUX_PLACES!r}):
        raise SystemExit(f"opened {{arguments[0]}}")
    if event == "import" and arguments[0].startswith(("guestinit.linux.", "pyroute2")):
        if arguments[0] != "guestinit.linux.mountinfo":  # which only parses text
            raise SystemExit(f"imported {{arguments[0]}}")

sys.addaudithook(refuse)
from guestinit import brands, cli

brands.load.__defaults__ = (Path(sys.argv.pop(1)),)
cli.main()
"""


@pytest.fixture
def run(smartos):
    root = smartos.root
    config = smartos.write(
        "config.toml",
        f'brand = "smartos"\nstate_dir = "{root}/state"\nrun_dir = "{root}/run"\n'
        f'[metadata]\ntransport = "unix:{root}/sock"\n[dns]\nnameservers = ["127.0.0.1:9"]\n',
    )

    def run(*arguments):
        command = [sys.executable, "-c", PROGRAM, root, "--config", config, *arguments]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode in (0, 3), result.stderr
        assert "Error" not in result.stdout + result.stderr
        return result.stdout

    return run


def test_vfstab_is_repaired_from_the_cache_and_clean_undoes_it(smartos, run):
    mountpoint = str(smartos.root.resolve() / "data")
    volumes = [{"name": "data", "nfsvolume": "127.0.0.1:/exports/data", "mountpoint": mountpoint}]
    original = zone.mdata_fetch("", volumes)
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        volumes[0]["options"] = f"vers=4,port={dead.getsockname()[1]}"
        with MetadataHost({"sdc:volumes": json.dumps(volumes)}) as host:
            host.serve_unix(smartos.root / "sock")
            assert json.loads(run("refresh", "--json"))["volumes"][0]["state"] == "waiting"

        (smartos.root / "sock").unlink()
        smartos.write("etc/vfstab", original)
        run("boot", "--timeout", "3")
        assert zone.nfs_client_mounts(smartos.read("etc/vfstab")) == []

        for command in ("status", "plan", "doctor", "shutdown", "clean"):
            run(command)
    assert smartos.read("etc/vfstab") == original


def test_shared_code_names_nothing_that_only_linux_has():
    # The RPC client tries that one, and does without it.
    names = set(" ".join(LINUX_ONLY.values()).split()) - {"TCP_USER_TIMEOUT"}
    package = Path(guestinit.__file__).parent
    found = [
        f"{path.relative_to(package)}: {node.attr}"
        for path in package.rglob("*.py")
        if "linux" not in path.relative_to(package).parts and path.stem not in ("kvm", "lx")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in names
    ]
    assert found == []


def test_a_line_that_is_off_with_no_volume_to_take_its_place_needs_attention(smartos, run):
    original = zone.mdata_fetch("", [{"nfsvolume": "127.0.0.1:/data", "mountpoint": "/data"}])
    smartos.write("etc/vfstab", vfstab.disable(original, {"/data"}))
    with MetadataHost() as host:
        host.serve_unix(smartos.root / "sock")
        for command in ("refresh", "status"):
            status = json.loads(run(command, "--json"))
            subjects = [problem["subject"] for problem in status["problems"]]
            assert (status["health"], subjects) == ("degraded", ["vfstab /data"])
    smartos.write("etc/vfstab", smartos.read("etc/vfstab").replace(" no ", " yes "))
    assert json.loads(run("status", "--json"))["health"] == "ok"
