"""NFS version 3 (RFC 1813) over a folder, with the habits of sdc-nfs, Triton's first server.

From its lib/fhdb.js, lib/mount.js and server.js:

- A handle is a random UUID that stands for a path, and is kept in a database across restarts.
- A rename over a file leaves the old handle standing, so that it leads to the new file.
- An unknown handle is BADHANDLE, and a known one whose path has gone is an I/O error.
- The fsid is the device number, which is another after each boot.
- READDIR makes its file ids up.
- MOUNT is on port 1892, and there is neither a lock manager nor version 4.

`nfs.py DATABASE` serves every folder of this machine, so it is for the lab's guest alone.
"""

import contextlib
import json
import os
import socket
import socketserver
import stat
import struct
import sys
import threading
import uuid
import zlib

NFS, MOUNT, PORTS = 100003, 100005, (2049, 1892)
IO, NOTSUPP, BADHANDLE = 5, 10004, 10001
UNCHANGED = bytes(8)  # no attributes from before a change, and none from after
TYPES = {stat.S_IFREG: 1, stat.S_IFDIR: 2, stat.S_IFLNK: 5}


def words(*values):
    return struct.pack(f">{len(values)}I", *values)


def opaque(data):
    return words(len(data)) + data + bytes(-len(data) % 4)


class Arguments:
    def __init__(self, data):
        self.data = memoryview(data)

    def take(self, size):
        taken, self.data = self.data[:size], self.data[size:]
        return bytes(taken)

    def number(self, size=4):
        return int.from_bytes(self.take(size), "big")

    def opaque(self):
        size = self.number()
        return self.take(size + -size % 4)[:size]

    def text(self):
        return os.fsdecode(self.opaque())


class Files:
    """What is served: the folders beneath `root`."""

    def __init__(self, root, database=None):
        self.root, self.database = str(root).rstrip("/"), database
        self.paths, self.handles = {}, {}
        self.lock = threading.Lock()
        self.reboot()
        if database and os.path.exists(database):
            with open(database) as file:
                self.paths, self.handles = json.load(file)

    def reboot(self):
        self.fsid, self.verifier = int.from_bytes(os.urandom(3), "big"), os.urandom(8)

    def handle_of(self, path):
        os.lstat(path)
        if path not in self.handles:
            self._assign(str(uuid.uuid4()), path)
        return opaque(self.handles[path].encode())

    def _assign(self, handle, path):
        self.handles[path], self.paths[handle] = handle, path
        self._save()

    def _save(self):
        if self.database:
            with open(self.database, "w") as file:
                json.dump([self.paths, self.handles], file)

    def _path(self, call):
        return self.paths[call.text()]

    def _entry(self, call):
        return os.path.normpath(os.path.join(self._path(call), call.text()))

    def _attributes(self, path):
        try:
            s = os.lstat(path)
        except FileNotFoundError:
            raise OSError(IO, "the handle's path has gone") from None
        kind = TYPES.get(stat.S_IFMT(s.st_mode), 1)
        times = [n for t in (s.st_atime_ns, s.st_mtime_ns, s.st_ctime_ns) for n in divmod(t, 10**9)]
        numbers = struct.pack(">5Q", s.st_size, s.st_size, 0, self.fsid, s.st_ino)
        return (
            words(kind, s.st_mode & 0o7777, s.st_nlink, s.st_uid, s.st_gid)
            + numbers
            + words(*times)
        )

    def _made(self, path):
        after = self._attributes(os.path.dirname(path))
        made = words(1) + self.handle_of(path) + words(1) + self._attributes(path)
        return made + words(0, 1) + after

    def _change(self, path, call):
        mode, _, _, size = (call.number(n) if call.number() else None for n in (4, 4, 4, 8))
        if mode is not None:
            os.chmod(path, mode)
        if size is not None:
            os.truncate(path, size)

    def mnt(self, call):
        return self.handle_of(os.path.normpath(self.root + call.text())) + words(1, 1)

    def getattr(self, call):
        return self._attributes(self._path(call))

    def setattr(self, call):
        self._change(self._path(call), call)
        return UNCHANGED

    def lookup(self, call):
        path = self._entry(call)
        return self.handle_of(path) + words(1) + self._attributes(path) + words(0)

    def access(self, call):
        return words(1) + self._attributes(self._path(call)) + call.take(4)

    def read(self, call):
        with open(self._path(call), "rb") as file:
            file.seek(call.number(8))
            data = file.read(call.number())
            return words(0, len(data), not file.read(1)) + opaque(data)

    def write(self, call):
        with open(self._path(call), "r+b") as file:
            file.seek(call.number(8))
            call.take(8)
            return UNCHANGED + words(file.write(call.opaque()), 2) + self.verifier

    def create(self, call):
        path, is_exclusive = self._entry(call), call.number() == 2
        with open(path, "x" if is_exclusive else "a"):
            if not is_exclusive:
                self._change(path, call)
        return self._made(path)

    def mkdir(self, call):
        os.mkdir(path := self._entry(call))
        return self._made(path)

    def remove(self, call):
        os.unlink(path := self._entry(call))
        self.paths.pop(self.handles.pop(path, None), None)
        self._save()
        return UNCHANGED

    def rename(self, call):
        self.move(self._entry(call), self._entry(call))
        return UNCHANGED * 2

    def move(self, old, new):
        os.rename(old, new)
        self._assign(self.handles.pop(str(old), None) or str(uuid.uuid4()), str(new))

    def readdir(self, call):
        path, cookie, _, room = self._path(call), call.number(8), call.take(8), call.number()
        reply, names = words(0) + bytes(8), sorted(os.listdir(os.fsencode(path)))
        for number, name in enumerate(names[cookie:], cookie + 1):
            entry = words(1, 0, zlib.crc32(name)) + opaque(name) + words(0, number)
            if len(reply) + len(entry) + 116 > room:
                return reply + words(0, 0)
            reply += entry
        return reply + words(0, 1)

    def fsstat(self, _):
        return words(0) + struct.pack(">6Q", *[1 << 30] * 6) + words(0)

    def fsinfo(self, _):
        return words(0, *[65536, 65536, 4096] * 2, 8192, 1 << 30, 0, 0, 1, 0x1B)

    def pathconf(self, _):
        return words(0, 32767, 255, 1, 1, 0, 1)

    def commit(self, _):
        return UNCHANGED + self.verifier


NAMES = """- getattr setattr lookup access - read write create mkdir - - remove - rename - readdir -
    fsstat fsinfo pathconf commit"""
PROCEDURES = {
    (MOUNT, 1): Files.mnt,
    **{
        (NFS, number): getattr(Files, name)
        for number, name in enumerate(NAMES.split())
        if name != "-"
    },
}


class Calls(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        while marker := self.rfile.read(4):
            call = Arguments(self.rfile.read(int.from_bytes(marker, "big") & 0x7FFFFFFF))
            xid, _, _, program, version, procedure = struct.unpack(">6I", call.take(24))
            for _ in ("credentials", "verifier"):
                call.number(), call.opaque()
            reply = words(xid, 1, 0, 0, 0) + self.answer(program, version, procedure, call)
            self.wfile.write(words(1 << 31 | len(reply)) + reply)

    def answer(self, program, version, procedure, call):
        if program not in (NFS, MOUNT):
            return words(1)
        if version != 3:
            return words(2, 3, 3)
        if procedure == 0 or (program, procedure) == (MOUNT, 3):
            return words(0)
        status, files = NOTSUPP, self.server.files
        try:
            if perform := PROCEDURES.get((program, procedure)):
                with files.lock:
                    return words(0, 0) + perform(files, call)
        except KeyError:
            status = BADHANDLE
        except OSError as error:
            status = error.errno
        return words(0, status) + UNCHANGED * 2


class Listener(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    request_queue_size = 128

    def __init__(self, address, files):
        super().__init__(address, Calls)
        self.files = files

    def handle_error(self, request, client_address):
        """A probe ends with a reset."""


@contextlib.contextmanager
def serving(files, address, ports=PORTS, pause=0.01):
    """Yields the listeners. Each looks every `pause` seconds whether it is to end."""
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(Listener((address, p), files)) for p in ports]
        for listener in listeners:
            threading.Thread(target=listener.serve_forever, args=[pause], daemon=True).start()
            stack.callback(listener.shutdown)
        yield listeners


def register(program, port):
    """With the system's rpcbind, as sdc-nfs does on SmartOS."""
    with socket.socket(type=socket.SOCK_DGRAM) as portmapper:
        portmapper.settimeout(30)
        call = words(program, 0, 2, 100000, 2, 1, 0, 0, 0, 0, program, 3, 6, port)
        portmapper.sendto(call, ("127.0.0.1", 111))
        portmapper.recv(64)


if __name__ == "__main__":
    with serving(Files("/", sys.argv[1]), "", pause=3600):
        for program, port in zip((NFS, MOUNT), PORTS):
            register(program, port)
        print("serving", flush=True)
        threading.Event().wait()
