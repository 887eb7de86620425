"""Just enough of an NFS version 3 server (RFC 1813) to be probed: every export is one empty folder.

It has no portmapper, and so keeps MOUNT on port 1892, as Triton's version 1 server does.
"""

import socketserver
import struct
import threading

NULL, GETATTR, READDIR, MNT = (100003, 0), (100003, 1), (100003, 16), (100005, 1)
FSID, ROOT = 7, 2
RESULTS = {
    NULL: b"",
    GETATTR: struct.pack(">6I3Q2Q6I", 0, 2, 0o755, 2, 0, 0, 0, 0, 0, FSID, ROOT, *[1] * 6),
    READDIR: struct.pack(">2IQ2I", 0, 0, 0, 0, 1),
    MNT: struct.pack(">2I4s2I", 0, 4, b"root", 1, 1),
}


class Calls(socketserver.StreamRequestHandler):
    def handle(self):
        while marker := self.rfile.read(4):
            call = self.rfile.read(int.from_bytes(marker, "big") & 0x7FFFFFFF)
            xid, _, _, program, _, procedure = struct.unpack_from(">6I", call)
            reply = struct.pack(">6I", xid, 1, 0, 0, 0, 0) + RESULTS[program, procedure]
            self.send(struct.pack(">I", 1 << 31 | len(reply)) + reply)

    def send(self, reply):
        self.wfile.write(reply)


class Listener(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """A probe ends with a reset."""


def serve(address):
    """Until the process ends."""
    for port in (2049, 1892):
        listener = Listener((address, port), Calls)
        threading.Thread(target=listener.serve_forever, args=[3600], daemon=True).start()
