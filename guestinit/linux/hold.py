"""Holds back the kernel's new calls, so that a server can finish its work before a change.

A call that a move cuts off is sent again while the server is still busy with it. Version 4 then
makes the caller wait 15 s, and version 3 drops the copy. Acknowledgements pass, so replies arrive.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple, Optional

from guestinit.errors import GuestinitError
from guestinit.linux import nft
from guestinit.model import KERNEL_PORTS, PROBE_PORTS, Mount

log = logging.getLogger(__name__)

_LAPSES_AFTER, _LONGEST_WAIT = 8, 4  # seconds
_SAMPLE, _LEAST_QUIET = 0.25, 0.05
_LONGEST_ACKNOWLEDGEMENT = {"ip": 80, "ip6": 100}  # bytes, with every TCP option

_one_at_a_time = threading.Lock()


class Traffic(NamedTuple):
    sent: int  # calls, including those that only wait in the socket
    received: int
    pending: Optional[int]  # calls with no reply yet, where the kernel says


def render(table: str, mounts: Iterable[Mount], seconds: int, every_other: bool) -> str:
    lines = [f"add table {table}", f"delete table {table}", f"table {table} {{"]
    servers = sorted({(m.address, m.port, m.noresvport) for m in mounts})
    ports = ", ".join(sorted({f"{port} timeout {seconds}s" for _, port, _ in servers}))
    lines += [
        "set lapsing { type inet_service; flags timeout;",
        f"elements = {{ {ports} }}; }}",
        "chain output { type filter hook output priority 0;",
    ]
    for address, port, noresvport in servers:
        ip, source = nft.family(address), f"tcp sport {nft.span(KERNEL_PORTS)}"
        if noresvport:
            source = f"tcp sport != {nft.span(PROBE_PORTS)} meta skuid 0"
        share = "numgen inc mod 2 0" if every_other else ""
        lines.append(
            f"{ip} daddr {address} tcp dport {port} tcp dport @lapsing {source} "
            f"meta length > {_LONGEST_ACKNOWLEDGEMENT[ip]} {share} drop"
        )
    return "\n".join([*lines, "}", "}", ""])


@contextmanager
def calls(
    name: str, mounts: Iterable[Mount], seconds: int, every_other: bool = False
) -> Iterator[None]:
    """Holds the calls to each mount's address and port, for `seconds` at the most. If only
    `every_other` packet is dropped, each call waits for TCP to send it again: about 0.2 s."""
    table = f"inet guestinit_{name}"
    nft.run("nft refused the hold", render(table, mounts, seconds, every_other))
    try:
        yield
    finally:
        with suppress(GuestinitError):  # then it lapses
            nft.run("nft did not end the hold", f"delete table {table}")


@contextmanager
def held(mounts: Sequence[Mount], read: Callable[[], Traffic]) -> Iterator[bool]:
    """Yields once the servers have answered what reached them. False if nothing can be held."""
    with _one_at_a_time, ExitStack() as stack:
        before, began, is_held = read(), time.monotonic(), False
        time.sleep(_SAMPLE)
        try:
            stack.enter_context(calls("hold", mounts, _LAPSES_AFTER))
            await_replies(before, time.monotonic() - began, read)
            is_held = True
        except GuestinitError as error:
            log.warning("%s: its move may delay some calls: %s", mounts[0].mountpoint, error)
        yield is_held


def await_replies(before: Traffic, ago: float, read: Callable[[], Traffic]) -> None:
    """The kernel does not say which calls got past the hold. Those from `before` it did, and those
    since we began to wait did not. The ones between get twice the time that a call now takes."""
    first = now = read()
    began = heard = time.monotonic()
    pace = ago / max(first.received - before.received, 1)
    quiet = _LEAST_QUIET + 2 * pace * min(first.pending or 4, first.sent - before.sent)
    while time.monotonic() < began + _LONGEST_WAIT:
        if now.pending is not None and now.pending <= now.sent - first.sent:
            return
        is_owed = now.pending is not None and now.pending > now.sent - before.sent
        if not is_owed and time.monotonic() >= heard + quiet:
            return
        time.sleep(0.01)
        earlier, now = now, read()
        if now.received != earlier.received:
            heard = time.monotonic()
