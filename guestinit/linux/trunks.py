"""The further addresses of its server that the kernel has given a mount of version 4.1 or later.

`max_connect` and `trunkdiscovery` do that, and the mount table shows none of them.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from guestinit.linux.repoint import sunrpc
from guestinit.model import Mount


def find(root: Path, mounts: Sequence[Mount]) -> dict[str, tuple[str, ...]]:
    """By device. A repoint that is half made would look the same, and is passed over."""
    able = [mount for mount in mounts if mount.minor_version and mount.route.is_whole]
    switches = defaultdict(set)
    for name, address in sunrpc.transports(root / sunrpc.SWITCHES).items() if able else ():
        switches[name.partition("/")[0]].add(address)
    trunked = [addresses for addresses in switches.values() if len(addresses) > 1]
    return {
        mount.device: tuple(sorted(addresses - {mount.believed_address}))
        for mount in able
        for addresses in trunked
        if mount.believed_address in addresses
    }
