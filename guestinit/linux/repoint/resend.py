"""Recovers the replies that are lost when a working version 3 connection is ended.

The kernel sends its unanswered requests again on the new connection. A server that is still working
on one drops the copy, and replies on the old connection, which has gone. The kernel would wait out
`timeo`, a minute, but a fresh connection makes it ask again, and by then the reply is cached.
"""

import time
from collections.abc import Callable, Sequence

_WAITS = (0.15, 0.3, 0.6, 1.2, 2.4, 4.8)  # seconds

Transports = Sequence[tuple[int, int]]  # requests sent and replies received on each


def recover(read: Callable[[], Transports], reconnect: Callable[[], None]) -> None:
    """Reconnects only while nothing is moving, since that could lose another reply."""
    written_off = 0  # a request that was sent twice stays short of a reply for good
    for wait in _WAITS:
        before = read()
        time.sleep(wait)
        after = read()
        unanswered = sum(sent - received for sent, received in after)
        if not unanswered:
            return
        if after == before and unanswered > written_off:
            written_off = unanswered
            reconnect()
