"""Deletes the conntrack entries that would keep a redirect from translating a new connection.

The kernel's RPC client connects again from the same port, and so meets its last connection's entry.
That may have outlived its socket, so the entries are found in conntrack's own table.
"""

import re
from collections.abc import Container

from guestinit.errors import GuestinitError
from guestinit.linux import sockets
from guestinit.runtime import child

# The ports as the first packet had them, and where replies come from.
_ENTRY = re.compile(r"sport=([0-9]+) dport=([0-9]+) .*?src=(\S+)")
# It also exits with 1 if nothing matched, or if an entry ended before it could be deleted.
_NOTHING_TO_DELETE = re.compile(r" 0 flow entries have been deleted|conntrack doesn't exist")
_TIMEOUT = 10


def forget(original: str, target: str, nfs: Container[sockets.Server]) -> None:
    """Those of the kernel's connections with `original` that do not lead to `target`."""
    flows = {
        f"--orig-dst {original} --dport {theirs} --reply-src {reached}"
        for ours, theirs, reached in _entries(original, "--orig-dst")
        if reached != target and sockets.is_kernels(ours, (original, theirs), nfs)
    }
    # Tracking that begins under a connection takes whoever speaks first for its client.
    flows |= {
        f"--orig-src {original} --sport {theirs}"
        for theirs, ours, _ in _entries(original, "--orig-src")
        if sockets.is_kernels(ours, (original, theirs), nfs)
    }
    for flow in sorted(flows):
        _run(original, f"-D {flow}")


def _entries(address: str, end: str) -> list[tuple[int, int, str]]:
    found = _ENTRY.findall(_run(address, f"-L {end} {address}"))
    return [(int(sport), int(dport), reached) for sport, dport, reached in found]


def _run(address: str, command: str) -> str:
    family = "ipv6" if ":" in address else "ipv4"
    result = child.run(["conntrack", "-f", family, "-p", "tcp", *command.split()], _TIMEOUT)
    if result.status and not _NOTHING_TO_DELETE.search(result.output):
        cause = result.output.partition("\n")[0] or f"exit status {result.status}"
        raise GuestinitError(f"connections to {address} may not follow its redirect: {cause}")
    return result.output
