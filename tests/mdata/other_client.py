"""Polls a serial port in a tight loop, under the platform's lock, as a loop of mdata-get would."""

import base64
import fcntl
import os
import sys
import termios
import zlib

BODY = b"0badcafe GET " + base64.b64encode(b"other")

while True:
    port = os.open(sys.argv[1], os.O_RDWR | os.O_NOCTTY)
    fcntl.lockf(port, fcntl.LOCK_EX)
    termios.tcflush(port, termios.TCIFLUSH)
    os.write(port, b"\nV2 %d %08x %s\n" % (len(BODY), zlib.crc32(BODY), BODY))
    heard = b""
    while not (b"0badcafe" in heard and heard.endswith(b"\n")):
        heard += os.read(port, 16)
    os.close(port)
