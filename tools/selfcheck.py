#!/usr/bin/env python3
"""Tries guestinit's mounts and moves in a real LX or SmartOS zone. Run it as root.

It needs one writable export whose server has two addresses. It mounts that on a scratch
directory, with a configuration of its own, so it reads no metadata and leaves a running daemon and
its volumes alone. It writes one small file to the export and removes it again.

With --relay the zone takes the first address onto its loopback for a moment. So no other mount may
be using that address.
"""

import argparse
import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path


class Failure(Exception):
    pass


def expect(condition, otherwise):
    if not condition:
        raise Failure(otherwise)


def bracketed(address):
    return f"[{address}]" if ":" in address else address


class Trial:
    def __init__(self, brand, export, first, second):
        self.brand, self.export, self.first, self.second = brand, export, first, second
        self.folder = Path(tempfile.mkdtemp(prefix="guestinit-", dir="/var/tmp"))
        # Apart from the folder, which is removed with all that is in it.
        self.mountpoint = Path(tempfile.mkdtemp(prefix="guestinit-mount-", dir="/var/tmp"))
        self.file = self.mountpoint / f".{self.folder.name}"
        self.user = None

    def boot(self):
        """`guestinit boot` mounts the volume"""
        self.want(self.first)
        self.guestinit("boot")
        expect(self.mounted_from() == self.source(self.first), "it is not in the mount table")
        self.file.write_text(self.folder.name)

    def adoption(self):
        """a mount that guestinit has no record of is adopted, in use"""
        for records in ("run", "state"):
            shutil.rmtree(self.folder / records)
        with self.file.open():
            self.arrives(self.first)

    def idle_move(self):
        """an idle volume moves"""
        self.want(self.second)
        self.arrives(self.second)

    def busy_move(self):
        """a busy volume is blocked, and its user is named"""
        self.user = subprocess.Popen(["sleep", "600"], cwd=self.mountpoint)
        self.want(self.first)
        volume = self.refresh()
        expect(volume["state"] == "blocked", f"it is {volume['state']}: {volume['reason']}")
        expect(f"sleep ({self.user.pid})" in volume["reason"], f"it says: {volume['reason']}")
        expect(self.mounted_from() == self.source(self.second), "it did not stay where it was")

    def hooked_move(self):
        """hooks stop and start the user, and the volume moves"""
        started = self.folder / "started"
        stop = ["sh", "-c", f"kill {self.user.pid} && sleep 1"]
        self.want(self.first, stop=stop, start=["cp", str(self.file), str(started)])
        self.arrives(self.first)
        expect(started.exists(), "the start hook did not run")

    def relay(self):
        """a file stays open through the relay, which ends once it is closed"""
        with self.file.open("r+") as file:
            self.want(self.second, "relay")
            volume = self.refresh()
            expect(
                volume["relayed_from"] == self.first, f"it is {volume['state']}: {volume['reason']}"
            )
            file.write(self.folder.name)
            file.flush()
            os.fsync(file.fileno())
        self.arrives(self.second)
        expect(not self.guestinit("relay", "--list").strip(), "the relay is still there")
        self.want(self.first)
        self.arrives(self.first)

    def locks(self):
        """a file on the volume can be locked"""
        with self.file.open("r+") as file:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def dead_move(self):
        """an idle volume moves away from an address that no longer answers"""
        input(f"Take {self.first} away from the server, then press Enter: ")
        self.want(self.second)
        self.arrives(self.second)

    def clean_up(self):
        if self.user:
            self.user.kill()
            self.user.wait()
        if self.mounted_from():
            # In children, since the server may be dead.
            for command in (["rm", "-f", self.file], ["umount", self.mountpoint]):
                subprocess.run(command, timeout=60)
        print(self.guestinit("relay", "--list"), end="")
        shutil.rmtree(self.folder)
        self.mountpoint.rmdir()

    def source(self, address):
        return f"{bracketed(address)}:{self.export}"

    def want(self, address, strategy="auto", **hooks):
        folders = {f"{name}_dir": str(self.folder / name) for name in ("run", "state")}
        volume = {"nfsvolume": self.source(address), "mountpoint": str(self.mountpoint), **hooks}
        tables = {
            "": {"brand": self.brand, "strategy": strategy, **folders},
            "[metadata]": {"transport": "none"},
            "[[volume]]": {"name": "selfcheck", **volume},
        }
        with (self.folder / "config.toml").open("w") as file:
            for heading, table in tables.items():
                rows = (f"{key} = {json.dumps(value)}" for key, value in table.items())
                print(heading, *rows, sep="\n", file=file)

    def guestinit(self, *arguments):
        command = ["guestinit", "--config", self.folder / "config.toml", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, timeout=180)
        expect(result.returncode in (0, 3), f"guestinit {arguments[0]}: {result.stderr.strip()}")
        return result.stdout

    def refresh(self):
        (volume,) = json.loads(self.guestinit("refresh", "--json"))["volumes"]
        return volume

    def arrives(self, address):
        volume = self.refresh()
        expect(volume["state"] == "mounted", f"it is {volume['state']}: {volume['reason']}")
        found = self.mounted_from()
        expect(found == self.source(address), f"the mount table has it from {found}")
        expect(self.file.read_text() == self.folder.name, "the file on it has changed")

    def mounted_from(self):
        """Asks the kernel, not guestinit."""
        table = Path("/etc/mnttab" if os.path.exists("/etc/mnttab") else "/proc/mounts")
        rows = [row.split() for row in table.read_text(errors="replace").splitlines()]
        return next((row[0] for row in rows if row[1:2] == [str(self.mountpoint)]), None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nfsvolume", help="ADDRESS:/PATH")
    parser.add_argument("second", help="another address of the same server")
    parser.add_argument("--dead", action="store_true", help="also ask for the first to be removed")
    parser.add_argument("--relay", action="store_true", help="also try the relay")
    parser.add_argument("--brand", default="auto", help="default: auto")
    arguments = parser.parse_args()
    first, found, path = arguments.nfsvolume.partition(":/")
    first, second = first.strip("[]"), arguments.second.strip("[]")
    if not found or first == second:
        parser.error("give ADDRESS:/PATH, and then a different address of that server")
    if os.geteuid() or not shutil.which("guestinit"):
        parser.error("run this as root, with guestinit on the PATH")

    print(*os.uname())
    trial = Trial(arguments.brand, "/" + path.strip("/"), first, second)
    steps = [trial.boot, trial.adoption, trial.idle_move, trial.busy_move, trial.hooked_move]
    steps += [trial.relay] if arguments.relay else []
    steps += [trial.dead_move, trial.locks] if arguments.dead else [trial.locks]
    status = 0
    try:
        for step in steps:
            step()
            print(f"ok      {step.__doc__}", flush=True)
    except (Failure, OSError, EOFError, subprocess.TimeoutExpired) as error:
        print(f"FAILED  {step.__doc__}: {error}")
        status = 1
    finally:
        try:
            trial.clean_up()
        except (OSError, subprocess.TimeoutExpired) as error:
            print(f"{trial.mountpoint} is left, and may still be mounted: {error}")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
