"""A table that keeps the kernel's calls from some servers. Acknowledgements pass, so replies come.

Its ports have a timeout, so that it lapses without us.
"""

from collections.abc import Sequence
from typing import NamedTuple

from guestinit.linux.firewall import nft
from guestinit.model import Mount
from guestinit.nfs.ports import kernel_ports, probe_ports

_LONGEST_ACKNOWLEDGEMENT = {"ip": 80, "ip6": 100}  # bytes, with every TCP option


class Hold(NamedTuple):
    mounts: Sequence[Mount]  # for their addresses and ports
    seconds: int


def render(table: str, hold: Hold) -> str:
    servers = sorted({(m.address, m.port, m.options.noresvport) for m in hold.mounts})
    ports = ", ".join(sorted({f"{port} timeout {hold.seconds}s" for _, port, _ in servers}))
    lines = [
        f"table {table} {{",
        "set lapsing { type inet_service; flags timeout;",
        f"elements = {{ {ports} }}; }}",
        "chain output { type filter hook output priority 0;",
    ]
    for address, port, noresvport in servers:
        ip, source = nft.family(address), f"tcp sport {nft.span(kernel_ports())}"
        if noresvport:
            source = f"tcp sport != {nft.span(probe_ports())} meta skuid 0"
        lines.append(
            f"{ip} daddr {address} tcp dport {port} tcp dport @lapsing {source} "
            f"meta length > {_LONGEST_ACKNOWLEDGEMENT[ip]} drop"
        )
    return "\n".join([*lines, "}", "}", ""])
