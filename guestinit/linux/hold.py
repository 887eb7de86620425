"""Holds back the kernel's new calls, so that a server can finish its work before a change.

A call that a move cuts off is sent again while the server is still busy with it. Version 4 then
makes the caller wait 15 s, and version 3 drops the copy.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, Optional

from guestinit.errors import BusyError, GuestinitError
from guestinit.linux.firewall.holds import Hold
from guestinit.linux.firewall.owner import Firewall
from guestinit.model import Mount

_LAPSES_AFTER, _LONGEST_WAIT = 8, 4  # seconds
_SAMPLE, _LEAST_QUIET = 0.25, 0.05

_one_at_a_time = threading.Lock()


class Traffic(NamedTuple):
    sent: int  # calls, including those that only wait in the socket
    received: int
    pending: Optional[int]  # calls with no reply yet, where the kernel says


@contextmanager
def held(
    firewall: Firewall, mounts: Sequence[Mount], read: Callable[[], Traffic]
) -> Iterator[bool]:
    """Yields once the servers have answered what reached them. Where nothing can be held the mounts
    must be idle, and it yields False."""
    with _one_at_a_time, ExitStack() as stack:
        before, began, is_held = read(), time.monotonic(), False
        time.sleep(_SAMPLE)
        try:
            stack.enter_context(firewall.holding("hold", Hold(mounts, _LAPSES_AFTER)))
            await_replies(before, time.monotonic() - began, read)
            is_held = True
        except GuestinitError as error:
            if before.pending or read() != before:
                raise BusyError(f"it waits to be idle, since {error}") from error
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
