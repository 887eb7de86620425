"""The native programs of a zone, strict about their arguments.

They follow illumos's usr/src/cmd/fs.d/nfs/{mount,umount,nfsstat}, cmd/fuser, syscall/utssys.c and
svc/milestone/mdata-fetch, and for LX brand/lx/lx_brand/common/mount_nfs.c.
Where the real program only warns, these refuse. Beneath the root "/" they drive Linux's NFS
client, which is for the lab's guest alone. Beneath any other root nothing is mounted: etc/mnttab
is the whole kernel, and faults.json says what goes wrong.
"""

import contextlib
import json
import os
import re
import sys
import time

ZONE = "c3a91e07-58b2-4f6d-9a10-2d7e6b4c8f15"
CALLS = "var/log/native-calls"
PURGED = "var/log/name-cache-purged"
INSIDE = "var/log/fuser-is-inside"
PROGRAMS = {
    "lx": {
        "native/usr/lib/fs/nfs/mount": "mount_nfs",
        "native/usr/bin/zonename": "zonename",
        "usr/local/sbin/mount.nfs": "linux_mount_nfs",
    },
    "smartos": {
        **{f"usr/sbin/{name}": name for name in ("mount", "umount", "fuser", "svcadm")},
        **{f"usr/bin/{name}": name for name in ("zonename", "svcs", "nfsstat")},
    },
}
SOCKETS = {"lx": "native/.zonecontrol/metadata.sock", "smartos": ".zonecontrol/metadata.sock"}
SYSTEM_MOUNTS = (
    f"zones/{ZONE}\t/\tzfs\trw,devices,setuid,dev=4410042\t1700000000\n"
    f"proc\t/proc\tproc\trw,nodevices,zone={ZONE},dev=8900012\t1700000001\n"
    f"mnttab\t/etc/mnttab\tmntfs\trw,nodevices,zone={ZONE},dev=8980012\t1700000001\n"
)
OPTION = re.compile(
    r"r[ow]|hard|soft|llock|noac|nocto|(no)?(intr|suid|setuid|devices|exec|xattr|forcedirectio)"
    r"|vers=[234]|proto=(tcp|udp)6?|sec=(sys|none|dh|krb5[ip]?)"
    r"|(port|[rw]size|timeo|retrans|retry|actimeo|ac(reg|dir)(min|max))=[0-9]+"
)
SOURCE = re.compile(r"(?:\[([0-9a-f:]+)\]|([0-9a-z.-]+)):(/[^,]*)")
TIMEOUT = 30  # seconds spent on a silent server


def scripts(brand, root, python, path=__file__):
    """The files that put the stand-ins in place, by their path beneath the root."""
    return {
        place: f"#!/bin/sh\necho {ZONE}\n"
        if name == "zonename"
        else f"#!/bin/sh\nexec '{python}' -SI '{path}' '{root}' {name} \"$@\"\n"
        for place, name in PROGRAMS[brand].items()
    }


def mdata_fetch(vfstab, volumes):
    """The text of vfstab once mdata:fetch has run."""
    for volume in volumes:
        source = volume["nfsvolume"]
        if not any(row.startswith((f"{source} ", f"{source}\t")) for row in vfstab.split("\n")):
            vfstab += f"{source} - {volume['mountpoint']} nfs - yes {volume.get('mode', 'rw')}\n"
    return vfstab


def nfs_client_mounts(vfstab):
    """The sources that nfs/client would wait for."""
    rows = [row.split() for row in vfstab.split("\n") if not row.startswith("#")]
    return [row[0] for row in rows if len(row) == 7 and (row[3], row[5]) == ("nfs", "yes")]


class Misuse(Exception):
    pass


class Kernel:
    """A kernel on paper."""

    def __init__(self, root):
        self.root = root
        self.faults = {}
        with contextlib.suppress(FileNotFoundError), open(f"{root}/faults.json") as file:
            self.faults = json.load(file)

    def rows(self):
        with open(f"{self.root}/etc/mnttab") as file:
            return [row.rstrip("\n").split("\t") for row in file]

    def save(self, rows):
        scratch = f"{self.root}/etc/mnttab.{os.getpid()}"
        with open(scratch, "w") as file:
            file.writelines("\t".join(row) + "\n" for row in rows)
        os.replace(scratch, f"{self.root}/etc/mnttab")

    def answers(self, host):
        return host not in self.faults.get("silent", ())

    def users(self, path):
        return self.faults.get("users", {}).get(path, [])

    def mount(self, source, path, options):
        """Returns the error, if there is one."""
        if not self.answers(source.partition(":")[0]):
            time.sleep(TIMEOUT)
        return self.faults.get("refusal")

    def version(self, path):
        """The highest that the server has, unless the mount named one."""
        return self.faults.get("version", 4)

    def start_lockd(self):
        os.makedirs(f"{self.root}/proc/77", exist_ok=True)
        with open(f"{self.root}/proc/77/comm", "w") as file:
            file.write("lx_lockd\n")

    def unmount(self, path, force):
        """False if it is busy."""
        if not force and path in self.faults.get("unwritten", ()):
            time.sleep(TIMEOUT)
        is_asked = os.path.exists(marks := f"{self.root}/{INSIDE}") and os.listdir(marks)
        is_held = is_asked or path in self.faults.get("held", ())
        return force or not (self.users(path) or is_held)


class Linux(Kernel):
    def rows(self):
        with contextlib.suppress(FileNotFoundError):
            return super().rows()
        return []

    def save(self, rows):
        # LX has the real thing in mountinfo.
        if os.path.exists("/etc/mnttab"):
            super().save(rows)

    def answers(self, host):
        import socket

        with contextlib.suppress(OSError), socket.create_connection((host, 111), 2):
            return True
        return False

    def users(self, path):
        def uses(pid):
            with contextlib.suppress(OSError):
                for link in ["cwd", *(f"fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd"))]:
                    if f"{os.readlink(f'/proc/{pid}/{link}')}/".startswith(f"{path}/"):
                        return True
            return False

        return [int(pid) for pid in os.listdir("/proc") if pid.isdigit() and uses(pid)]

    def mount(self, source, path, options):
        four = "vers=4.0,clientaddr=0.0.0.0"  # a zone offers no callbacks
        spelling = {"llock": "nolock", "nodevices": "nodev", "vers=4": four}
        # Without noatime, Linux's stat would ask the server after every read. illumos's does not.
        listed = ",".join(spelling.get(option, option) for option in [*options, "noatime"])
        for highest in [""] if "vers=" in listed else [f",{four}", ",vers=3"]:
            arguments = source, path, "-no", listed + highest
            if not os.spawnl(os.P_WAIT, "/sbin/mount.nfs", "mount.nfs", *arguments):
                return None
        return f"mount: {path}: failed"

    def version(self, path):
        with open("/proc/mounts") as table:
            return 4 if f" {path} nfs4 " in table.read() else 3

    def start_lockd(self):
        """It only has the name: the locks are Linux's."""
        os.system("cp /bin/sleep /tmp/lx_lockd; systemd-run -qu lx_lockd /tmp/lx_lockd infinity")

    def unmount(self, path, force):
        import ctypes

        # A forced unmount on illumos takes the mount away from its users.
        return ctypes.CDLL(None).umount2(os.fsencode(path), 3 if force else 0) == 0


@contextlib.contextmanager
def table(kernel):
    import fcntl

    with open(f"{kernel.root}/{CALLS}") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        rows = kernel.rows()
        yield rows
        kernel.save(rows)


def mount(kernel, *arguments):
    if arguments[:2] != ("-F", "nfs"):
        raise Misuse("expected -F nfs")
    return mount_nfs(kernel, *arguments[2:])


def mount_nfs(kernel, *arguments):
    if len(arguments) != 4 or arguments[0] != "-o":
        raise Misuse("expected -o OPTIONS SOURCE MOUNTPOINT")
    _, listed, source, path = arguments
    options = listed.split(",")
    if unknown := [option for option in options if not OPTION.fullmatch(option)]:
        raise Misuse(f"unknown options {unknown}")
    if len({option.partition("=")[0] for option in options}) < len(options):
        raise Misuse("an option is given twice")
    if not SOURCE.fullmatch(source) or not path.startswith("/"):
        raise Misuse("expected one HOST:/PATH and an absolute mountpoint")
    path = os.path.realpath(path)  # as mount(2) does, whoever made the links
    if "proto=" in listed and ("6" in re.search("proto=[^,]*", listed)[0]) != ("[" in source):
        return fail(33, "nfs mount: no applicable transport")
    if any(row[1] == path for row in kernel.rows()):
        return fail(33, f"nfs mount: mount: {path}: Device busy")
    if error := kernel.mount(source, path, options):
        return fail(33, f"nfs mount: {error}")
    with table(kernel) as rows:
        # As on illumos, the lowest free device number is used again.
        taken = {row[3].rpartition("dev=")[2] for row in rows}
        device = next(f"{n:x}" for n in range(0x8B00002, 0x8C00000) if f"{n:x}" not in taken)
        shown = f"{listed},xattr,zone={ZONE},dev={device}"
        rows.append([source, path, "nfs", shown, str(int(time.time()))])
    return 0


def linux_mount_nfs(kernel, *arguments):
    """Linux's own helper, whose mount(2) an LX zone emulates. Only that starts lx_lockd."""
    if len(arguments) != 5 or arguments[2:4] != ("-n", "-o"):
        raise Misuse("expected SOURCE MOUNTPOINT -n -o OPTIONS")
    source, path, *_, listed = arguments
    if kernel.faults.get("no rpcbind") and "vers=3" in listed:
        return fail(32, "mount.nfs: rpc.statd is not running but is required for remote locking.")
    status = mount_nfs(kernel, "-o", listed.replace("nodev", "nodevices"), source, path)
    if not status:
        kernel.start_lockd()
    return status


def nfsstat(kernel, *arguments):
    if arguments != ("-m",):
        raise Misuse("expected -m")
    for source, path, kind, options, _ in kernel.rows():
        if kind == "nfs":
            given = re.search("vers=(.)", options)
            flags = (
                f"vers={given[1] if given else kernel.version(path)},proto=tcp,sec=sys,hard,intr"
            )
            print(f"{path} from {source}\n Flags:\t\t{flags}\n Attr cache:\tacregmin=3\n")
    return 0


def umount(kernel, *arguments):
    if not arguments or arguments[:-1] not in [(), ("-f",)] or not arguments[-1].startswith("/"):
        raise Misuse("expected [-f] MOUNTPOINT")
    path, force = arguments[-1], len(arguments) == 2
    found = [row for row in kernel.rows() if row[1] == path]
    if not found:
        return fail(1, f"umount: warning: {path} not in mnttab")
    if not kernel.unmount(path, force):
        open(f"{kernel.root}/{PURGED}", "w").close()
        return fail(32, f"nfs umount: {path}: is busy")
    with table(kernel) as rows:
        rows.remove(found[-1])
    # The mount is gone, and now the program tells the server so.
    source = SOURCE.fullmatch(found[-1][0])
    if "vers=4" not in found[-1][3] and not kernel.answers(source[1] or source[2]):
        time.sleep(5 if force else TIMEOUT)
    return 0


def fuser(kernel, *arguments):
    if len(arguments) != 2 or arguments[0] != "-c":
        raise Misuse("expected -c MOUNTPOINT")
    os.write(2, os.fsencode(f"{arguments[1]}: "))
    # With the name cache purged, only a process that is in the root directory holds it.
    is_inside = os.getcwd() == arguments[1]
    if is_inside and (seconds := kernel.faults.get("fuser_takes")):
        os.makedirs(mark := f"{kernel.root}/{INSIDE}/{os.getpid()}")
        time.sleep(seconds)
        os.rmdir(mark)
    is_held = is_inside or not os.path.exists(f"{kernel.root}/{PURGED}")
    users = {*kernel.users(arguments[1]), *([os.getpid()] if is_inside else [])}
    for pid in sorted(users) if is_held else ():
        os.write(1, b" %7d" % pid)
        os.write(2, b"co")
    os.write(2, b"\n")
    return 0


def svcs(kernel, *arguments):
    if len(arguments) != 4 or arguments[:3] != ("-H", "-o", "state"):
        raise Misuse("expected -H -o state FMRI")
    state = kernel.faults.get("services", {}).get(arguments[3], "online")
    if state is None:
        return fail(1, f"svcs: Pattern '{arguments[3]}' doesn't match any instances")
    print(state)
    return 0


def svcadm(kernel, *arguments):
    """For the relay's service, which the lab's systemd supervises in SMF's place."""
    verbs = {("enable", "-t"): "start", ("disable", "-st"): "stop"}
    if arguments[:2] not in verbs or arguments[2:] != ("svc:/site/guestinit-relay:default",):
        raise Misuse("expected enable -t or disable -st, and the relay's FMRI")
    if kernel.root != "/":
        return fail(1, f"svcadm: Pattern '{arguments[2]}' doesn't match any instances")
    return os.spawnlp(os.P_WAIT, "systemctl", "systemctl", verbs[arguments[:2]], "guestinit-relay")


def metadata(_, socket_path, folder):
    """Not a native program: the host's end of the socket, with one file for each key."""
    sys.path.insert(0, os.path.dirname(__file__))
    from metadata import MetadataHost

    class Files:
        def get(self, key):
            with contextlib.suppress(FileNotFoundError), open(f"{folder}/{key}") as file:
                return file.read()

    with MetadataHost() as host:
        host.values = Files()
        host.serve_unix(socket_path)
        time.sleep(3600)


def fail(status, message):
    print(message, file=sys.stderr)
    return status


def main(root, name, *arguments):
    def record(*words):
        with open(f"{root}/{CALLS}", "a") as calls:
            print(*words, file=calls)

    record(name, *arguments)
    every = mount, mount_nfs, linux_mount_nfs, umount, nfsstat, fuser, svcs, svcadm, metadata
    programs = {program.__name__: program for program in every}
    try:
        return programs[name]((Linux if root == "/" else Kernel)(root), *arguments)
    except Misuse as error:
        record("MISUSE:", error)
        return fail(99, f"{name}: {error}")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
