"""A table that takes to a redirect's target what else a new mount needs, beside the kernel's calls.

mount.nfs calls the portmapper and mountd itself, from any port. A datagram says which program it is
for. A connection does not, so those go by the ports that the server's portmapper gave.
"""

from collections.abc import Collection, Mapping

from guestinit.linux.firewall import redirects
from guestinit.nfs.portmapper import MOUNTD, PORTMAPPER, STATD

TABLE = "guestinit_forward"
_PROGRAM = "@th,160,32"  # in a call over UDP
_CALLED = (PORTMAPPER, MOUNTD.number, STATD.number)


def render(family: str, targets: Mapping[str, str], ports: Mapping[str, Collection[int]]) -> str:
    choices = []
    for original, target in sorted(targets.items()):
        kinds = [f"meta l4proto udp {_PROGRAM} {each}" for each in _CALLED]
        kinds += [f"tcp dport {port}" for port in sorted(ports[original])]
        # By the connection's address, since a redirect may have readdressed the packet.
        choices += [
            f"ct original {family} daddr {original} {kind} {family} daddr set {target} accept"
            for kind in kinds
        ]
    chains = redirects.translation(family, choices, targets)
    return "\n".join([f"table {family} {TABLE} {{", *chains, "}", ""])
