"""Works out which RPC transports belong to which mounts.

The kernel does not say (before Linux 6.5), so transports are matched by their address. That fails
only when a move stops half way or brings two servers' mounts to one address, and for those cases
each move is noted as a transfer. With those notes lost, mounts at one address are treated as one
group.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Optional

from guestinit.model import Mount, Route

ELSEWHERE = "elsewhere"


class Transfer(NamedTuple):
    """The transports of the clients that the kernel files under one first address."""

    transports: frozenset[str]
    addresses: frozenset[str]  # where they may point: one address once the move has ended
    ended: bool = False


Transfers = Mapping[str, Transfer]


def prune(
    transfers: Transfers, mounts: Sequence[Mount], transports: Mapping[str, str]
) -> Transfers:
    """Drops what has gone, since the kernel reuses a transport's name."""
    firsts = {mount.first_address for mount in mounts}
    kept = {}
    for first, transfer in transfers.items():
        alive = frozenset(t for t in transfer.transports if transports.get(t) in transfer.addresses)
        if alive and first in firsts:
            kept[first] = transfer._replace(transports=alive)
    return kept


def group(
    mounts: Sequence[Mount], transports: Mapping[str, str], transfers: Transfers
) -> list[Mount]:
    """Fills in their routes."""
    grouped = []
    mounts = [_locate(mount, transports, transfers) for mount in mounts]
    for mount in mounts:
        if transfer := _transfer(mount, transfers):
            name, torn = f"moved from {mount.first_address}", not transfer.ended
        else:
            name, torn = mount.address, bool(_left_behind(mount, mounts, transports))
        route = Route("repoint", name, condition="torn" if torn else "whole")
        grouped.append(mount._replace(route=route))
    return grouped


def owned(
    members: Sequence[Mount],
    mounts: Sequence[Mount],
    transports: Mapping[str, str],
    transfers: Transfers,
) -> dict[str, str]:
    """One group's transports, with their addresses."""
    names: set[str] = set()
    claimed = {name for transfer in transfers.values() for name in transfer.transports}
    for mount in members:
        transfer = _transfer(mount, transfers)
        names |= transfer.transports if transfer else _left_behind(mount, mounts, transports)
        # A transport made after a move, such as a new mount's lock manager's, is in no transfer.
        rivals = [m for m in mounts if m.address == mount.address and not _transfer(m, transfers)]
        if not transfer or not rivals:
            names |= {t for t, at in transports.items() if at == mount.address} - claimed
    return {name: transports[name] for name in names if name in transports}


def _locate(mount: Mount, transports: Mapping[str, str], transfers: Transfers) -> Mount:
    """The kernel shows only the first address of a mount that is not in our table."""
    if mount.is_shown or mount.address != mount.first_address:
        return mount
    if transfer := transfers.get(mount.first_address):
        return mount._replace(address=transports[min(transfer.transports)])
    is_there = mount.address in transports.values()
    return mount if is_there else mount._replace(mountpoint="", address=ELSEWHERE)


def _transfer(mount: Mount, transfers: Transfers) -> Optional[Transfer]:
    transfer = transfers.get(mount.first_address)
    return transfer if transfer and mount.address in transfer.addresses else None


def _left_behind(mount: Mount, mounts: Sequence[Mount], transports: Mapping[str, str]) -> set[str]:
    if any(other.address == mount.first_address for other in mounts):
        return set()
    return {name for name, address in transports.items() if address == mount.first_address}
