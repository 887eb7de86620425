"""Before Linux 6.13, closing a TLS transport with a full send buffer hangs its mounts for good."""

from collections.abc import Sequence
from pathlib import Path

from guestinit.errors import GuestinitError
from guestinit.linux import machine, sockets
from guestinit.linux.repoint import sunrpc
from guestinit.model import Mount, Move
from guestinit.runtime.store import read_text

_FIXED_IN = (6, 13)


def is_clogged(root: Path, mounts: Sequence[Mount]) -> bool:
    addresses, switches = {address for address, _ in _at_risk(mounts)}, root / sunrpc.SWITCHES
    transports = sunrpc.transports(switches) if addresses else {}
    names = (name for name, address in transports.items() if address in addresses)
    return any("WRITE_SPACE" in read_text(switches / name / "xprt_state") for name in names)


def require_flow(root: Path, moves: Sequence[Move]) -> None:
    """Before a hold too, which would keep a full connection full until TCP closed it."""
    if is_clogged(root, [mount for move in moves for mount in move.mounts]):
        raise GuestinitError(
            "its TLS connection is full of unsent writes, and this kernel would hang if that were "
            "closed; the old address must answer until they are sent"
        )


def prepare(root: Path, moves: Sequence[Move]) -> None:
    """A planned move's connections are ended at once, since its hold could yet fill them."""
    planned = [mount for move in moves if move.planned for mount in move.mounts]
    working = sockets.established(_at_risk(planned))
    require_flow(root, moves)
    sockets.drop(working)


def _at_risk(mounts: Sequence[Mount]) -> set[sockets.Server]:
    servers = {(m.believed_address, m.port) for m in mounts if m.security.transport}
    return servers if servers and machine.kernel_version() < _FIXED_IN else set()
