"""Idle CPU and `status`, which emulation would distort, in namespaces on the host.

The host may have no NFS client, so the daemon reads the kernel's tables from a folder.
"""

import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from itertools import cycle
from pathlib import Path

import guestinit
from tests.bench.costs import FOLLOWED, FOLLOWED_SERVERS
from tests.isolation import ISOLATED, SETTINGS
from tests.lab.waiting import wait_until
from tests.standins import nfs
from tests.standins.metadata import MetadataHost

SERVERS = [f"127.0.1.{number}" for number in range(1, 11)]
SETTLE = 30  # seconds in which the daemons take their first notes
DAEMON = """
import sys, functools, pathlib, guestinit.brands, guestinit.cli
guestinit.brands.load = functools.partial(guestinit.brands.load, root=pathlib.Path(sys.argv.pop()))
guestinit.cli.main()
"""
DNSMASQ = "dnsmasq --no-daemon --conf-file=/dev/null --no-resolv --no-hosts --local=/#/ --port=5353"
# As long as a version 4.2 mount's.
STATISTICS = "\txprt:\ttcp 700 0 1 0 9 50 50 0 50 0 2 0 0\n" + "\t  OPERATION: 0 0 0 0 0 0\n" * 130
OPTIONS = (
    "rw,vers=3,rsize=131072,wsize=131072,namlen=255,hard,proto=tcp,timeo=600,retrans=2,sec=sys"
)


def measure(seconds=300, runs=21):
    compileall.compile_dir(guestinit.__path__[0], quiet=1)  # as an installed package is
    inner = [*ISOLATED, sys.executable, "-m", __name__, str(seconds), str(runs)]
    return json.loads(subprocess.run(inner, stdout=subprocess.PIPE, check=True).stdout)


@contextmanager
def running(*argv):
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def write_tables(root, mounts):
    tables = {
        "proc/self/mountinfo": Path("/proc/self/mountinfo").read_text(),
        "proc/self/mountstats": Path("/proc/self/mountstats").read_text(),
        "proc/fs/nfsfs/volumes": "",
    }
    for number, (host, address, path) in enumerate(mounts, 900):
        source, packed = f"{host}:/data", bytes(map(int, address.split("."))).hex()
        lines = (
            f"{number} 1 0:{number} / {path} rw - nfs {source} {OPTIONS},addr={address}\n",
            f"device {source} mounted on {path} with fstype nfs statvers=1.1\n{STATISTICS}",
            f"v3 {packed}  801 0:{number} 7:0 no\n",
        )
        tables = {name: text + line for (name, text), line in zip(tables.items(), lines)}
    tables["proc/net/rpc/nfs"] = "net 0 0 0 0\nrpc 50 0 50\n"
    for name, text in tables.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / "sys/kernel/sunrpc/xprt-switches").mkdir(parents=True)
    for name in ("etc", "proc/sys", "sys/class"):
        (root / name).symlink_to(f"/{name}")


@contextmanager
def daemon(hosts, followed=0):
    """Yields its process id and the `status` command, once it has found every volume well.

    With `followed`, there is no list, and that many mounts of others'.
    """
    with tempfile.TemporaryDirectory() as name, MetadataHost() as metadata:
        folder = Path(name)
        volumes = [
            {"name": f"v{number}", "nfsvolume": f"{host}:/data", "mountpoint": f"{name}/v{number}"}
            for number, host in enumerate(hosts)
        ]
        mounts = [(at, at, volume["mountpoint"]) for at, volume in zip(cycle(SERVERS), volumes)]
        if followed:
            turns = zip(range(followed), cycle(zip(hosts, SERVERS)))
            volumes, mounts = [], [(*server, f"{name}/v{number}") for number, server in turns]
        metadata.values["guestinit:volumes"] = json.dumps(volumes)
        metadata.serve_unix(folder / "metadata")
        write_tables(folder / "root", mounts)
        follow = f"follow.enabled = {json.dumps(bool(followed))}\n"
        (folder / "config.toml").write_text(follow + SETTINGS.format(folder=folder))
        (folder / "hosts").touch()
        config = f"--config={folder}/config.toml"
        status = [Path(sys.executable).with_name("guestinit"), config, "status"]

        def is_well():
            found = json.loads(subprocess.run([*status, "--json"], capture_output=True).stdout)
            return found["daemon"] and sum(v["ready"] for v in found["volumes"]) == len(mounts)

        with running(sys.executable, "-c", DAEMON, config, "run", folder / "root") as process:
            wait_until(is_well, "the daemon to adopt its volumes")
            yield process.pid, status


def cpu_seconds(pid):
    """Of all its threads, to the nanosecond, and of its children, to the clock tick."""
    children = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[13:15]
    return time.clock_gettime(~pid << 3 | 2) + sum(map(int, children)) / os.sysconf("SC_CLK_TCK")


def timed(argv):
    began = time.monotonic()
    subprocess.run(argv, stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - began


def inside(seconds, runs):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    names = [f"data{number}.example.test" for number in range(len(SERVERS))]
    records = [f"--host-record={name},{address},30" for name, address in zip(names, SERVERS)]
    with ExitStack() as stack:
        files = nfs.Files(folder := stack.enter_context(tempfile.TemporaryDirectory()))
        os.mkdir(f"{folder}/data")
        for address in SERVERS:
            stack.enter_context(nfs.serving(files, address, pause=1))
        stack.enter_context(running(*DNSMASQ.split(), *records))
        daemons = {
            "10 volumes by address": daemon(SERVERS),
            "10 volumes by name": daemon(names),
            "100 volumes by name": daemon(names * 10),
            f"following {FOLLOWED} mounts": daemon(names[:FOLLOWED_SERVERS], FOLLOWED),
        }
        daemons = {by: stack.enter_context(each) for by, each in daemons.items()}
        commands = {
            "status": daemons["10 volumes by name"][1],
            "python": [sys.executable, "-c", "pass"],
        }
        time.sleep(SETTLE)
        times = [{name: timed(argv) for name, argv in commands.items()} for _ in range(runs)]
        before = {by: cpu_seconds(pid) for by, (pid, _) in daemons.items()}
        time.sleep(seconds)
        cpu = {by: (cpu_seconds(pid) - before[by]) / seconds for by, (pid, _) in daemons.items()}
        timed(commands["status"])  # which fails unless all is still well
    return {"cpu": cpu, **{name: [each[name] for each in times] for name in commands}}


if __name__ == "__main__":
    print(json.dumps(inside(*map(int, sys.argv[1:]))))
