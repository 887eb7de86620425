#!/usr/bin/env python3
"""Tries guestinit's mounts, moves and relay in a real LX or SmartOS zone. Run it as root.

It mounts a writable volume on a scratch directory, with a configuration of its own, so it reads no
metadata and leaves a running daemon and its volumes alone. It writes one small file there, undoes
all that it did, and prints a report.

A move needs two addresses. Given one, it makes up the other: it puts 203.0.113.254 on the zone's
loopback, and passes that on to the server, which must speak NFS version 4.
"""

import argparse
import fcntl
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

MADE_UP, ADDRESS_OBJECT, NFS_PORT = "203.0.113.254", "lo0/guestinitcheck", 2049
NATIVE = "/native" if os.path.isdir("/native/usr") else ""
IPADM = f"{NATIVE}/usr/sbin/ipadm"
# It is a process apart, so that a volume which hangs cannot hang the check.
WRITER = """
import os, sys
with open(sys.argv[1], "r+") as file:
    print("open", flush=True)
    file.write(sys.stdin.read())
    file.flush()
    os.fsync(file.fileno())
"""


class Failure(Exception):
    pass


def expect(condition, otherwise):
    if not condition:
        raise Failure(otherwise)


def bracketed(address):
    return f"[{address}]" if ":" in address else address


def run(*command, timeout=60):
    """What it printed, whether or not it worked."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return (done.stdout + done.stderr).strip()


class MadeUpAddress:
    """A second address for a server that has one."""

    def __init__(self, server):
        self.server, self.sockets, self.is_up = server, [], False

    def bring_up(self):
        """the zone can put an address on its loopback, and listen there"""
        said = run(
            IPADM, "create-addr", "-t", "-T", "static", "-a", f"{MADE_UP}/32", ADDRESS_OBJECT
        )
        expect(not said, said)
        self.is_up = True
        self.sockets.append(listener := socket.create_server((MADE_UP, NFS_PORT)))
        threading.Thread(target=self.serve, args=[listener], daemon=True).start()

    def take_away(self):
        for sock in self.sockets:
            with suppress(OSError), sock:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                sock.shutdown(socket.SHUT_RDWR)
        if self.is_up:
            said = run(IPADM, "delete-addr", ADDRESS_OBJECT)
            expect(not said, said)
        self.is_up = False

    def serve(self, listener):
        with suppress(OSError):
            while True:
                client, (peer, port) = listener.accept()
                # It must lend its reserved ports to nobody but the zone's kernel and root.
                if peer != MADE_UP or port >= 1024 or not (server := self.connect()):
                    client.close()
                    continue
                self.sockets += [client, server]
                for ends in [(client, server), (server, client)]:
                    threading.Thread(target=self.copy, args=ends, daemon=True).start()

    def connect(self):
        for port in range(1023, 664, -1):
            try:
                server = socket.create_connection((self.server, NFS_PORT), 5, ("", port))
            except (ConnectionError, socket.timeout):
                break
            except OSError:  # the port is taken
                continue
            server.settimeout(None)
            return server
        return None

    def copy(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


class Trial:
    def __init__(self, brand, export, first, second):
        self.brand, self.export, self.first, self.second = brand, export, first, second
        self.folder = Path(tempfile.mkdtemp(prefix="guestinit-", dir="/var/tmp"))
        # Apart from the folder, which is removed with all that is in it.
        self.mountpoint = Path(tempfile.mkdtemp(prefix="guestinit-", dir="/var/tmp"), "volume")
        self.mountpoint.mkdir()
        self.file = self.mountpoint / f".{self.folder.name}"
        self.user, self.said = None, ""
        self.made_up = MadeUpAddress(second) if first == MADE_UP else None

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
        command = [sys.executable, "-c", WRITER, self.file]
        self.user = subprocess.Popen(command, stdin=-1, stdout=-1, text=True)
        expect(self.user.stdout.readline(), "the file cannot be opened")
        if self.made_up:
            self.made_up.take_away()
        self.want(self.second, "auto" if self.made_up else "relay")
        volume = self.refresh()
        expect(volume["relayed_from"] == self.first, f"it is {volume['state']}: {volume['reason']}")
        self.user.communicate(self.folder.name, timeout=90)
        expect(self.user.returncode == 0, "a write through the relay failed")
        self.arrives(self.second)
        expect(self.first not in self.guestinit("relay", "--list"), "the relay is still there")
        if not self.made_up:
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

    def explain(self):
        """What a maintainer will ask for."""
        print(f"\nguestinit's last words:\n{self.said}")
        config = self.folder / "config.toml"
        commands = [("guestinit", "--config", config, "doctor"), (IPADM, "show-addr")]
        for command in [*commands, (f"{NATIVE}/usr/bin/nfsstat", "-m"), ("netstat", "-an")]:
            lines = run(*command, timeout=30).splitlines()
            kept = [line for line in lines if command[0] != "netstat" or str(NFS_PORT) in line]
            print("\n$", *command)
            print(*kept, sep="\n")

    def clean_up(self):
        if self.user:
            self.user.kill()
            with suppress(subprocess.TimeoutExpired):
                self.user.wait(10)
        # In children, since the server may be dead. Nothing but our own file is on this mount.
        place, umount = self.mountpoint, shutil.which("/usr/sbin/umount") or "umount"
        for command in [("rm", "-f", self.file), (umount, place), (umount, "-f", place)]:
            if self.mounted_from() and (said := run(*command, timeout=30)):
                print(*command, f"said: {said}")
        if self.made_up:
            self.made_up.take_away()
        expect(not self.mounted_from(), f"{self.mountpoint} is still mounted")
        self.want(None)
        self.guestinit("refresh")  # which takes down a relay that nothing uses
        shutil.rmtree(self.folder)
        with suppress(FileNotFoundError):
            self.mountpoint.rmdir()
        self.mountpoint.parent.rmdir()

    def source(self, address):
        return f"{bracketed(address)}:{self.export}"

    def want(self, address, strategy="auto", **hooks):
        folders = {f"{name}_dir": str(self.folder / name) for name in ("run", "state")}
        tables = {
            "": {"brand": self.brand, "strategy": strategy, **folders},
            "[metadata]": {"transport": "none"},
        }
        if address:
            volume = {"nfsvolume": self.source(address), "mountpoint": str(self.mountpoint)}
            options = {"options": "vers=4"} if self.made_up else {}
            tables["[[volume]]"] = {"name": "selfcheck", **volume, **options, **hooks}
        with (self.folder / "config.toml").open("w") as file:
            for heading, table in tables.items():
                rows = (f"{key} = {json.dumps(value)}" for key, value in table.items())
                print(heading, *rows, sep="\n", file=file)

    def guestinit(self, *arguments):
        command = ["guestinit", "--config", self.folder / "config.toml", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, timeout=180)
        self.said = result.stderr.strip() or self.said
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
    parser.add_argument("second", nargs="?", help="another address of that server, if it has one")
    parser.add_argument("--dead", action="store_true", help="also ask for the first to be removed")
    parser.add_argument("--relay", action="store_true", help="also relay the first to the second")
    parser.add_argument("--brand", default="auto", help="default: auto")
    arguments = parser.parse_args()
    first, found, path = arguments.nfsvolume.partition(":/")
    first, second = first.strip("[]"), (arguments.second or "").strip("[]")
    if not found or first == second or (not second and (arguments.dead or ":" in first)):
        parser.error("give ADDRESS:/PATH, and for --dead or IPv6 another address of that server")
    if os.geteuid() or not shutil.which("guestinit"):
        parser.error("run this as root, with guestinit on the PATH")

    print(run("guestinit", "--version"), "on Python", sys.version.split()[0])
    print(*os.uname(), run(f"{NATIVE}/usr/bin/uname", "-v") if NATIVE else "")
    addresses = (first, second) if second else (MADE_UP, first)
    trial = Trial(arguments.brand, "/" + path.strip("/"), *addresses)
    steps = [trial.made_up.bring_up] if trial.made_up else []
    steps += [trial.boot, trial.adoption, trial.idle_move, trial.busy_move, trial.hooked_move]
    steps += [trial.relay] if arguments.relay or trial.made_up else []
    steps += [trial.dead_move, trial.locks] if arguments.dead else [trial.locks]
    status = 0
    try:
        for step in steps:
            began = time.monotonic()
            step()
            print(f"ok      {step.__doc__} ({time.monotonic() - began:.0f} s)", flush=True)
    except (Failure, OSError, EOFError, subprocess.TimeoutExpired) as error:
        print(f"FAILED  {step.__doc__}: {error}")
        trial.explain()
        status = 1
    finally:
        try:
            trial.clean_up()
        except (Failure, OSError, subprocess.TimeoutExpired) as error:
            print(f"FAILED  undoing it all: {error}")
            status = 1
    print(
        "\nPlease send this report to guestinit's maintainers. It names your addresses and paths."
    )
    return status


if __name__ == "__main__":
    sys.exit(main())
