"""The source ports by which the kernel's connections are told from our probes, and from others'.

A site can give the kernel more with `sunrpc.min_resvport` and `max_resvport`. Ours then move down.
"""

from pathlib import Path

from guestinit.model import KERNEL_PORTS, PROBE_PORTS
from guestinit.runtime.store import read_text

_BELOW = KERNEL_PORTS[0] - PROBE_PORTS[0]
LOWEST = _BELOW + 1  # that leaves room for ours

_kernels = KERNEL_PORTS


def kernel_ports() -> range:
    return _kernels


def probe_ports() -> range:
    first = _kernels[0] - _BELOW
    return range(first, first + len(PROBE_PORTS))


def configured(root: Path) -> tuple[int, int]:
    least, most = (read_text(root / f"proc/sys/sunrpc/{end}_resvport") for end in ("min", "max"))
    return int(least or KERNEL_PORTS[0]), int(most or KERNEL_PORTS[-1])


def learn(root: Path) -> None:
    """The usual ones always count, since a mount may be older than the setting. Those that any
    program may be given never do."""
    global _kernels
    least, most = configured(root)
    anybodys = read_text(root / "proc/sys/net/ipv4/ip_local_port_range").split()[:1]
    end = max(min([most + 1, *map(int, anybodys)]), KERNEL_PORTS.stop)
    _kernels = range(max(min(least, KERNEL_PORTS[0]), LOWEST), end)
