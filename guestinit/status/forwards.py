"""How each line of `[follow.forward]` stands, in words."""

from collections.abc import Iterable, Sequence

from guestinit.model import MountTable
from guestinit.plan.data import Decision
from guestinit.plan.forward import Line, Trouble, fault
from guestinit.status.documents import ForwardStatus
from guestinit.status.sentences import Wording

_WORDINGS = {
    Trouble.CHECKING: Wording("checking", "it is being set up"),
    Trouble.UNABLE: Wording(
        "unprotected",
        "new mounts of it cannot be forwarded without Linux's nftables",
        "install nftables and restart guestinit, or in a zone use [follow.names]",
    ),
    Trouble.NO_DAEMON: Wording(
        "unprotected",
        "only the daemon keeps it with {name}, and puts it back after a reload of the firewall",
        "start the daemon",
    ),
    Trouble.FAILED: Wording("action-failed", "{detail}", "remove the cause; it is tried again"),
    Trouble.NO_ROUTE: Wording(
        "no-route",
        "this guest has no route to it, so a mount fails before it can be forwarded",
        "add any route to {address}, such as a default one",
    ),
    Trouble.NO_ADDRESS: Wording(
        "no-address", "{detail}, so new mounts {fate}", "correct {name}, or its record"
    ),
    Trouble.SILENT: Wording(
        "no-answer",
        "new mounts go to {target}, but {detail}",
        "check the server and its network, and the record of {name}",
    ),
    Trouble.HELD: Wording(
        "shared-connection",
        "{name} gives {listed}, but new mounts go to {target} with {detail}, which is not followed",
        "unmount {detail}, or run `guestinit move {target} {listed}`",
    ),
}


def statuses(
    lines: Iterable[Line], table: MountTable, decisions: Sequence[Decision]
) -> list[ForwardStatus]:
    followed = {d.mount.group for d in decisions if d.mount and not d.unprotected}
    return [_status(line, table, followed) for line in lines]


def _status(line: Line, table: MountTable, followed: set[str]) -> ForwardStatus:
    address, name, target = line.address, line.name, table.forwards.get(line.address) or None
    cause = reason = step = None
    if found := fault(line, table, followed):
        facts = {
            "address": address,
            "name": name,
            "target": target,
            "listed": next(iter(line.given), ""),
            "detail": found.detail or f"{name} has no IPv{6 if ':' in address else 4} address",
            "fate": f"still go to {target}" if target else "wait",
        }
        cause, reason, step = (text.format_map(facts) or None for text in _WORDINGS[found.trouble])
    return ForwardStatus(
        address=address, name=name, target=target, cause=cause, reason=reason, next=step
    )
