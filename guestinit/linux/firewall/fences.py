"""An nftables table that keeps the kernel's NFS client from connecting to some addresses.

Only new connections are held back: one that still works leads to the server that it always did.
A stranger resets the old connection, and the kernel connects again sooner than any program could
step in. So the table itself closes a fence for a moment on every reset, which gives us time to ask.

Every address in it has a timeout, so that it lapses without us.
"""

from collections.abc import Collection, Iterator

from guestinit.linux.firewall import nft
from guestinit.model import Fence
from guestinit.nfs.ports import kernel_ports, probe_ports

TABLE = "inet guestinit_fence"
_TYPES = {"ip": "ipv4_addr", "ip6": "ipv6_addr"}
_RESET_FOR, _CLOSED_FOR, _WATCHED_FOR = 5, 30, 180  # seconds


def renewed_after(fences: Collection[Fence]) -> float:
    """Seconds."""
    return (_CLOSED_FOR if any(fence.is_closed for fence in fences) else _WATCHED_FOR) / 4


def render(fences: Collection[Fence], dropped: Collection[str], proven: Collection[str]) -> str:
    """Leaves alone what the table knows of other addresses, and of those not yet asked."""
    lines = [f"add table {TABLE}"]
    for hook, others in (("input", "& rst == 0"), ("output", "& (syn | ack) != syn")):
        # After the redirects' translation, so that the addresses are the real ones.
        lines += [
            f"add chain {TABLE} {hook} {{ type filter hook {hook} priority 0; }}",
            f"flush chain {TABLE} {hook}",
            f"add rule {TABLE} {hook} tcp flags {others} accept",
        ]
    for family in nft.FAMILIES:
        ours = [fence for fence in fences if nft.family(fence.address) == family]
        closed = {fence.address for fence in ours if fence.is_closed}
        opened = {fence.address for fence in ours if fence.is_closed is False}
        opened |= {address for address in dropped if nft.family(address) == family}
        cleared = {address for address in proven if nft.family(address) == family}
        lines += [
            *_rules(family, {fence.address for fence in ours if fence.noresvport}),
            f"flush set {TABLE} servers_{family}",
            *_add(f"servers_{family}", {f"{f.address} . {f.port}" for f in ours}, _WATCHED_FOR),
            *_remove(f"closed_{family}", closed | opened),
            *_add(f"closed_{family}", closed, _CLOSED_FOR),
            *_remove(f"reset_{family}", cleared),
        ]
    return "\n".join(lines) + "\n"


def _rules(ip: str, unreserved: Collection[str]) -> Iterator[str]:
    kind = _TYPES[ip]
    yield f"add set {TABLE} servers_{ip} {{ type {kind} . inet_service; flags timeout; }}"
    yield f"add set {TABLE} closed_{ip} {{ type {kind}; flags timeout; }}"
    yield f"add set {TABLE} reset_{ip} {{ type {kind}; size 4096; flags dynamic, timeout; }}"
    resets = [f"tcp dport {probe_ports()[0]}-{kernel_ports()[-1]}"]
    connects = [f"tcp sport {nft.span(kernel_ports())}"]
    if listed := ", ".join(sorted(unreserved)):
        # Nothing tells such a mount's socket from that of another program of root's.
        resets.append(f"{ip} saddr {{ {listed} }}")
        connects.append(
            f"{ip} daddr {{ {listed} }} {ip} daddr . tcp dport @servers_{ip} "
            f"tcp sport != {nft.span(probe_ports())} meta skuid 0"
        )
    for match in resets:
        yield (
            f"add rule {TABLE} input {match} {ip} saddr . tcp sport @servers_{ip} "
            f"add @reset_{ip} {{ {ip} saddr timeout {_RESET_FOR}s }}"
        )
    for match in connects:
        for name in ("closed", "reset"):
            yield f"add rule {TABLE} output {match} {ip} daddr @{name}_{ip} drop"


def _add(name: str, keys: Collection[str], seconds: int) -> list[str]:
    listed = ", ".join(f"{key} timeout {seconds}s" for key in sorted(keys))
    return [f"add element {TABLE} {name} {{ {listed} }}"] if keys else []


def _remove(name: str, keys: Collection[str]) -> list[str]:
    """To delete what is not there would fail."""
    deletion = f"delete element {TABLE} {name} {{ {', '.join(sorted(keys))} }}"
    return [*_add(name, keys, _CLOSED_FOR), deletion] if keys else []
