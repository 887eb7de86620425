"""Asks a name again and again, until an address that has gone missing is back or is withdrawn."""

from collections.abc import Callable, Collection, Iterator
from typing import Optional

from guestinit.sources.dns.resolver import Sample
from guestinit.sources.dns.rotation import History, family_of

_MOST_USELESS = 8  # answers in a row, after which its own servers are taken to show another view


def confirm(
    history: History,
    latest: Collection[str],
    sought: Collection[str],
    samples: Callable[[str], Iterator[Optional[Sample]]],
    may_ask: Callable[[], bool],
) -> tuple[History, bool]:
    """The new history, and whether `may_ask` has cut it short."""
    for kind, is_ipv6 in (("A", False), ("AAAA", True)):
        missing = {address for address in sought if (":" in address) == is_ipv6}
        more, useless, is_slow = samples(kind), 0, True
        while (missing := missing & history.sightings.keys()) and useless < _MOST_USELESS:
            if not may_ask():
                return history, True
            useless += 1
            try:
                sample = next(more)
            except StopIteration:
                break
            if sample is None:
                continue
            history, is_ours = _heard(history, latest, sample, family_of(min(missing)))
            missing -= {*sample.addresses}
            if is_ours:
                useless, is_slow = 0, False
        if missing and is_slow:
            history = history.without_the_withdrawn(latest, is_slow=True)
    return history, False


def _heard(
    history: History, latest: Collection[str], sample: Sample, in_family: Callable[[str], bool]
) -> tuple[History, bool]:
    """The new history, and whether the answer spoke for what the guest is given."""
    given, known = sample.addresses, history.sightings
    if not sample.is_foreign:
        return history.heard(given, False, in_family).without_the_withdrawn(latest), True
    is_ours = history.shares_a_view_with(given) or not (given or any(map(in_family, latest)))
    history = history.heard(
        [address for address in given if address in known],
        True,
        lambda address: in_family(address) and (is_ours or known[address].is_foreign),
    )
    return history.without_the_withdrawn(latest), is_ours
