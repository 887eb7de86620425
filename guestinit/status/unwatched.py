"""With no daemon to watch it, being in the mount table does not show that a mount is well."""

from collections.abc import Sequence
from concurrent import futures
from contextlib import closing
from functools import partial
from typing import Optional

from guestinit import brands
from guestinit.config import Config
from guestinit.model import OWN_FIREWALL, Mount
from guestinit.nfs.dialect import NFS_PROGRAM, NULL
from guestinit.nfs.rpc import Connection
from guestinit.runtime import jobs
from guestinit.status import published
from guestinit.status.documents import ProblemStatus, Status

LONGEST_WAIT = 8  # seconds, for all servers together
_TIMEOUT = 2  # for a host to acknowledge a packet
_START = "start the daemon, or run `guestinit refresh`"


def examined(config: Config, status: Status) -> Status:
    """With the mounts whose servers are silent, and those that cannot do without the daemon."""
    brand = brands.load(config)
    on_top = brand.observe().on_top()
    mounts = {
        volume["name"]: mount
        for volume in status["volumes"]
        if volume["state"] == "mounted" and (mount := on_top.get(volume["mountpoint"] or ""))
    }
    silent = silences([*mounts.values()])
    last = published.read(config, brand.machine())
    left_at = {v["name"]: v["address"] for v in last["volumes"]} if last else {}
    volumes, problems = [], [*status["problems"]]
    for volume in status["volumes"]:
        if mount := mounts.get(name := volume["name"]):
            if mount in silent:
                volume = volume.copy()
                volume["state"], volume["ready"], volume["next"] = "unreachable", False, _START
                volume["reason"] = f"{mount.address}: {silent[mount]}"
                volume["cause"] = "filtered-port" if silent[mount] == OWN_FIREWALL else "no-answer"
            if need := _need(mount, left_at.get(name)):
                problems.append(ProblemStatus(subject=name, message=need))
        volumes.append(volume)
    health = "degraded" if silent or problems else status["health"]
    return {**status, "volumes": volumes, "problems": problems, "health": health}


def silences(mounts: Sequence[Mount]) -> dict[Mount, str]:
    """Those whose server does not answer one NULL call, and why. No mountpoint is touched."""
    servers = {m: (m.address, m.port, m.version) for m in mounts if not m.options.obstacle}
    calls = {server: jobs.submit(partial(_call, *server)) for server in {*servers.values()}}
    ended = futures.wait(calls.values(), LONGEST_WAIT).done
    errors = {
        server: call.exception() if call in ended else "it does not answer"
        for server, call in calls.items()
    }
    return {mount: str(errors[server]) for mount, server in servers.items() if errors[server]}


def _call(address: str, port: int, version: int) -> None:
    with closing(Connection(address, port, _TIMEOUT)) as connection:
        connection.call(NFS_PROGRAM, version, NULL)


def _need(mount: Mount, left_at: Optional[str]) -> Optional[str]:
    if not mount.route.is_whole:
        return f"its move to {mount.address} is not finished; {_START}"
    if mount.is_redirected:
        return (
            f"it reaches {mount.address} by a redirect, which only the daemon would put back after "
            "a reload of the firewall; start the daemon, or remount it"
        )
    if left_at and left_at != mount.address:
        return (
            f"it was last seen at {left_at}, and the mount table shows {mount.address}: it may "
            f"need a redirect, which has gone or which only root can see; {_START}"
        )
    return None
