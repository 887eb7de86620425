"""The metadata protocol's framing. Bytes go in and values come out; there is no I/O here."""

import base64
import binascii
import re
import zlib
from collections.abc import Iterator
from typing import Optional

from guestinit.errors import GuestinitError

MAX_VALUE = 1 << 20
MAX_LINE = MAX_VALUE * 4 // 3 + 64  # that value in base64, and its frame

NEGOTIATE = b"NEGOTIATE V2\n"
V2_OK = b"V2_OK"
INVALID_COMMAND = b"invalid command"
FAILURE = b"FAILURE"

_FRAME = re.compile(rb"V2 (\d{1,12}) ([0-9a-f]{8}) (([0-9a-f]+) ([A-Z]+)(?: (.*))?)")
_HEADER = re.compile(rb"V2 \d+ [0-9a-f]+ ([0-9a-f]+) ")


class MetadataError(GuestinitError):
    """An exchange with the metadata service failed."""


class RefusedError(MetadataError):
    """The host answered FAILURE. The connection is still good."""


class TooLargeError(MetadataError):
    """One value is past the limit. The connection is still good."""

    def __init__(self) -> None:
        super().__init__("the value is larger than the limit of 1 MiB")


def excerpt(data: bytes) -> str:
    """Safe to print, whatever the host sent."""
    return repr(data[:60])[1:]


class Lines:
    """Splits a stream into lines. Of an overlong line it keeps only enough to tell so."""

    def __init__(self) -> None:
        self._partial = bytearray()

    @property
    def overflowing(self) -> bool:
        return len(self._partial) > MAX_LINE

    def feed(self, data: bytes) -> list[bytes]:
        lines = []
        *ends, rest = data.split(b"\n")
        for end in ends:
            lines.append(bytes(self._partial + end)[: MAX_LINE + 1])
            self._partial.clear()
        self._partial += rest
        del self._partial[MAX_LINE + 1 :]
        return lines


def v2_request(key: str, request_id: bytes) -> bytes:
    body = b"%s GET %s" % (request_id, base64.b64encode(key.encode()))
    return b"V2 %d %08x %s\n" % (len(body), zlib.crc32(body), body)


def v2_value(lines: Iterator[bytes], request_id: bytes, shared: bool) -> Optional[bytes]:
    """None if there is no such key. Lines that were meant for somebody else are passed over."""
    while not (header := _HEADER.match(line := next(lines))) or header[1] != request_id:
        if not (header or shared):
            raise MetadataError(f"the reply is not a V2 frame: {excerpt(line)}")
    if len(line) > MAX_LINE:
        raise TooLargeError
    frame = _FRAME.fullmatch(line.rstrip(b"\r"))
    if not frame or (int(frame[1]), int(frame[2], 16)) != (len(frame[3]), zlib.crc32(frame[3])):
        raise MetadataError("the reply's length or checksum is wrong")
    try:
        payload = base64.b64decode(frame[6] or b"", validate=True)
    except binascii.Error:
        raise MetadataError("the reply's payload is not base64") from None
    if frame[5] == b"NOTFOUND":
        return None
    if frame[5] != b"SUCCESS":
        detail = f": {excerpt(payload)}" if payload else ""
        raise RefusedError(f"the host answered {frame[5][:20].decode()}{detail}")
    if len(payload) > MAX_VALUE:
        raise TooLargeError
    return payload


def v1_value(lines: Iterator[bytes]) -> Optional[bytes]:
    """The same for a host without V2, which has neither request ids nor checksums."""
    if (status := next(lines)) == b"NOTFOUND":
        return None
    if status == FAILURE:
        raise RefusedError("the host answered FAILURE")
    if status != b"SUCCESS":
        raise MetadataError(f"the host answered {excerpt(status)}")
    value = bytearray()
    while (line := next(lines)) != b".":
        if len(value) <= MAX_VALUE + 1:
            value += line.removeprefix(b".") + b"\n"
    if len(value) > MAX_VALUE + 1:
        raise TooLargeError
    return bytes(value[:-1])
