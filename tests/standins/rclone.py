"""The stand-in NFS server, with the habits of `rclone serve nfs --nfs-cache-type disk`.

From rclone's cmd/serve/nfs/cache.go and filesystem.go, and go-nfs's file.go:

- A handle is the MD5 of a path within the served folder, and outlasts a restart. Here every file
  counts as having been asked for before.
- An unknown handle is stale.
- File ids count up from the start, in the order in which files are met.
- The fsid is 0, and all three times are the time of the last write.

`python3 -m tests.standins.rclone FOLDER` listens on every address, so it is for the lab's guest.
"""

import hashlib
import os
import struct
import sys
import threading

from tests.standins import nfs

STALE = 70


class HashedFiles(nfs.Files):
    def __init__(self, folder):
        super().__init__("/")
        self.folder, self.fileids = folder, {}

    def handle_of(self, path):
        os.lstat(path)
        handle = hashlib.md5(os.fsencode(path[len(self.folder) + 1 :])).digest()
        self.paths[handle] = path
        return nfs.opaque(handle)

    def _path(self, call):
        handle = call.opaque()
        if handle not in self.paths:
            for folder, _, names in os.walk(self.folder):
                for path in (folder, *(os.path.join(folder, name) for name in names)):
                    self.handle_of(path)
        if handle not in self.paths or not os.path.lexists(self.paths[handle]):
            raise OSError(STALE, "no path has this hash")
        return self.paths[handle]

    def _attributes(self, path):
        found, fileid = (
            super()._attributes(path),
            self.fileids.setdefault(path, len(self.fileids) + 1),
        )
        return found[:44] + struct.pack(">2Q", 0, fileid) + found[68:76] * 3


if __name__ == "__main__":
    files = HashedFiles(sys.argv[1])
    with nfs.serving(files, "", pause=3600):
        for program, port in zip((nfs.NFS, nfs.MOUNT), nfs.PORTS):
            nfs.register(program, port)
        print("serving", flush=True)
        threading.Event().wait()
