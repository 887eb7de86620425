"""The mount gate's two BPF programs.

The first notes the address and the source that a thread asks to mount. The second runs when the
kernel has the file system ready, and before anybody can see it. If the table has that address with
`VACATED`, it refuses the mount, unless the table also has it with one of these words:

- `ANY_SOURCE`;
- the mount's source;
- the address that the mount's transport has.

Each entry's value is the time until which it counts.
"""

import errno
from collections.abc import Mapping

from guestinit.linux import bpf
from guestinit.linux.bpf import R0, R1, R2, R3, R4, R6, R7, STACK, Code
from guestinit.model import ANY_SOURCE

VACATED = "gone"
ADDRESS_SIZE, WORD_SIZE = 48, 208
KEY_SIZE = ADDRESS_SIZE + WORD_SIZE

ON_OPTION, ON_MOUNT = "security_fs_context_parse_param", "security_sb_kern_mount"
_TO_TRANSPORT = (
    "super_block.s_fs_info",
    "nfs_server.client",
    "rpc_clnt.cl_xprt",
    "rpc_xprt.address_strings",
)
MODULES = ("nfs", "sunrpc")
NAMES = (
    *(ON_OPTION, ON_MOUNT, *_TO_TRANSPORT, "super_block.s_magic"),
    *("fs_context.source", "fs_context.net_ns", "net.ns", "ns_common.inum"),
)

_NFS_MAGIC = 0x6969
_OPTION_NAME, _OPTION_TEXT = 0, 16  # in `struct fs_parameter`, where the text is in a union
_THREAD, _SCRATCH, _KEY = -8, -16, -16 - KEY_SIZE  # on the stack
_WORD = _KEY + ADDRESS_SIZE


def key(address: str, word: str) -> bytes:
    text = word.encode(errors="surrogateescape")
    return address.encode().ljust(ADDRESS_SIZE, b"\0") + text.ljust(WORD_SIZE, b"\0")


def entry(key: bytes) -> tuple[str, str]:
    address, word = key[:ADDRESS_SIZE].rstrip(b"\0"), key[ADDRESS_SIZE:].rstrip(b"\0")
    return address.decode(), word.decode(errors="surrogateescape")


def noting(kernel: Mapping[str, int], notes: int, network: int) -> Code:
    """Another `network` namespace has NFS clients of its own, and none of our redirects."""
    return [
        *_begin(),
        *_follow(1, _OPTION_NAME),
        *_read_text(_SCRATCH, 8),
        *bpf.unless_equal(R0, len(b"addr\0"), "end"),
        *bpf.load(R0, STACK, _SCRATCH),
        *bpf.unless_equal(R0, _number("addr"), "end"),
        *bpf.call_on(bpf.DELETE, notes, _THREAD),
        *_follow(0, kernel["fs_context.net_ns"], kernel["net.ns"] + kernel["ns_common.inum"]),
        *bpf.unless_equal(R3, network, "end"),
        *_follow(1, _OPTION_TEXT),
        *_read_text(_KEY, ADDRESS_SIZE),
        *_follow(0, kernel["fs_context.source"]),
        *_read_text(_WORD, WORD_SIZE),
        *bpf.copy(R3, STACK, _KEY),
        *bpf.constant(R4, 0),
        *bpf.call_on(bpf.UPDATE, notes, _THREAD),
        "end",
        *bpf.leave(0),
    ]


def judging(kernel: Mapping[str, int], notes: int, table: int) -> Code:
    def admit_if_listed(label: str) -> Code:
        found = [*bpf.call_on(bpf.LOOKUP, table, _KEY), *bpf.if_null(R0, label), *bpf.load(R7, R0)]
        return [*found, *bpf.call(bpf.NOW), *bpf.if_greater(R7, R0, "admit"), label]

    by_transport: Code = []
    if all(name in kernel for name in _TO_TRANSPORT):  # modules have had types since Linux 5.11
        transport = _follow(0, *(kernel[name] for name in _TO_TRANSPORT))
        by_transport = [*transport, *_read_text(_WORD, WORD_SIZE), *admit_if_listed("elsewhere")]
    return [
        *_begin(),
        *bpf.call_on(bpf.LOOKUP, notes, _THREAD),
        *bpf.if_null(R0, "admit"),
        *bpf.copy(R3, R0),
        *_read(bpf.READ, _KEY, KEY_SIZE),
        *bpf.call_on(bpf.DELETE, notes, _THREAD),
        *_follow(0, kernel["super_block.s_magic"]),
        *bpf.unless_equal(R3, _NFS_MAGIC, "admit"),
        *admit_if_listed("another source"),
        *by_transport,
        *_word(ANY_SOURCE),
        *admit_if_listed("another server"),
        *_word(VACATED),
        *bpf.call_on(bpf.LOOKUP, table, _KEY),
        *bpf.if_null(R0, "admit"),
        *bpf.leave(-errno.EREMCHG),
        "admit",
        *bpf.leave(0),
    ]


def _begin() -> Code:
    thread = [*bpf.call(bpf.THREAD), *bpf.store(_THREAD, R0)]
    return [*bpf.copy(R6, R1), *thread, *bpf.clear(_KEY, KEY_SIZE)]


def _follow(argument: int, *offsets: int) -> Code:
    """Leaves in R3 what a chain of pointers leads to, from one of the function's arguments."""
    code = bpf.load(R3, R6, 8 * argument)
    for offset in offsets:
        code += [*bpf.copy(R3, R3, offset), *_read(bpf.READ, _SCRATCH, 8)]
        code += bpf.load(R3, STACK, _SCRATCH)
    return code


def _read(helper: int, place: int, size: int) -> Code:
    return [*bpf.copy(R1, STACK, place), *bpf.constant(R2, size), *bpf.call(helper)]


def _read_text(place: int, size: int) -> Code:
    return [*bpf.clear(place, size), *_read(bpf.READ_TEXT, place, size)]


def _word(text: str) -> Code:
    """Of at most four letters."""
    return [*bpf.clear(_WORD, WORD_SIZE), *bpf.constant(R0, _number(text)), *bpf.store(_WORD, R0)]


def _number(text: str) -> int:
    return int.from_bytes(text.encode(), "little")
