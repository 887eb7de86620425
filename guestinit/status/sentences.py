"""The words for what the planner has found. A topic's gaps are filled from its facts."""

from typing import TYPE_CHECKING, Literal, NamedTuple, Optional, Union

from guestinit.model import Why

if TYPE_CHECKING:  # to read a status, the planner need not be loaded
    from guestinit.plan.causes import Cause, Fault
    from guestinit.plan.data import Decision


class Wording(NamedTuple):
    cause: Union["Cause", Literal["{fault}", ""]]
    reason: str
    step: str = ""


class Words(NamedTuple):
    cause: Optional[str]
    reason: Optional[str]
    step: Optional[str]


_AGAIN = "it is tried again"
_CORRECT = "correct {listed.source}, which gives {listed.address} for {name}"
_IF_REPLACED = "only if the volume was replaced, {remounting} accepts it"
_NEW_HANDLES = "it is back with new file handles, as after a migration"
_REPLACE = "if nothing needs that mount, `guestinit remount {name}` replaces it"
_STOP_USERS = f"stop what uses {{mountpoint}}; {_AGAIN}"
_STRANDED = "its move may have stranded version 3 locks on the server"
_UMOUNT = "choose another mountpoint or, if nothing needs that mount: umount {path}"
_UNPIN = "unless the pin is right: guestinit unpin {name}"

# Where a volume stands. Each may also use {name}, {mountpoint}, {here} and {remounting}.
STANDINGS = {
    # Its entry and its mountpoint
    "invalid": Wording("invalid-entry", "{fault}", "correct the entry for {name} in {source}"),
    "unlisted": Wording("unlisted", "it is no longer listed"),
    "lists unread": Wording("lists-unread", "kept until every list has been read"),
    "holds a mount": Wording("in-use", "it is no longer listed, but {path} is mounted in it"),
    "not mounted": Wording("not-mounted", "not mounted yet", "guestinit refresh"),
    "cannot mount": Wording("cannot-mount", "{lack}", "guestinit doctor"),
    "parent": Wording("parent-unmounted", "{path} must be mounted first"),
    "occupied": Wording("mountpoint-taken", "another file system ({kind}) is on {path}", _UMOUNT),
    "would hide": Wording(
        "mountpoint-taken", "mounting it would hide the mount on {path}", _UMOUNT
    ),
    "predecessor": Wording("mountpoint-taken", "{other} is still on its mountpoint"),
    "foreign export": Wording(
        "mountpoint-taken", "somebody else has mounted {here}:{export} there", _REPLACE
    ),
    "foreign mode": Wording(
        "mountpoint-taken", "it was mounted {mode}, and not by guestinit", _REPLACE
    ),
    "new export": Wording("entry-changed", "it is mounted from {here}:{export} there", _REPLACE),
    "new options": Wording("entry-changed", "new options are pending"),
    "hides files": Wording("hides-files", "it hides local files that were there first: {files}"),
    "paused": Wording("paused", "", "guestinit resume {name}"),
    "all paused": Wording("paused", "", "guestinit resume"),
    "held back": Wording("", "a change is held back: {change}"),
    "pinned": Wording("pinned", "it is pinned to {pin}{other}", _UNPIN),
    "going to its pin": Wording("", "it is pinned to {pin}{other}"),
    # Its server
    "looking": Wording("checking", "looking for its server"),
    "checking the mount": Wording("checking", "checking what is there"),
    "checking": Wording("checking", "{listed.source} lists {address}, which is being checked"),
    "remark": Wording("{fault}", "{said}"),
    "out of reach": Wording(
        "{fault}", "{said}", "check the server and its network; guestinit keeps looking for it"
    ),
    "own firewall": Wording(
        "filtered-port",
        "{said}",
        "let NFS out through this guest's firewall; guestinit keeps trying",
    ),
    "stale": Wording(
        "another-volume",
        "{here} no longer serves this volume: {detail}",
        "if the volume has moved, announce its new address; only if it was replaced or "
        "has migrated, {remounting} accepts what is there now",
    ),
    "older copy": Wording(
        "older-copy",
        "{found}",
        "bring back the server that has the latest data; or {accepting} accepts the loss",
    ),
    "unvouched": Wording(
        "{fault}",
        "{found}",
        "bring back the server that has the latest data; or, if {address} has its very disk, "
        "guestinit move {here} {address} --same-disk",
    ),
    "fewer rights": Wording(
        "fewer-rights",
        "not moving to {address}: {detail}",
        "export {export} to this guest at {address} as at {here}",
    ),
    # A wrong record is likelier than a new volume, and correcting it can do no harm.
    "misled": Wording("{fault}", f"{{found}}; {_CORRECT}; {_IF_REPLACED}", _CORRECT),
    "misled by a pin": Wording(
        "{fault}", f"{{found}}; guestinit unpin {{name}}; {_IF_REPLACED}", "guestinit unpin {name}"
    ),
    "refused": Wording(
        "{fault}",
        "{listed.source} lists {address}, but {detail}",
        "keep {here}; `guestinit check {name} {address}` gives the cause",
    ),
    "fenced": Wording(
        "fenced",
        "{address} is fenced off, since it does not serve a volume mounted from there",
        "correct that volume's source, or remount it; `guestinit status` shows which it is",
    ),
    "unprotected": Wording(
        "unprotected", "it is unprotected, and would not be followed if it moved: {obstacle}"
    ),
    "cannot follow": Wording(
        "unprotected",
        "{listed.source} lists {address}, but it cannot be followed: {obstacle}",
        "keep {here} until {remounting} has taken it there",
    ),
    "straggler": Wording(
        "unprotected",
        "one of its connections cannot be moved, and calls on it may hang: {found}",
        "keep that address, or bring it back, until {remounting} has ended the connection",
    ),
    # Its move
    "moving": Wording("moving", "{how}"),
    "redirect lost": Wording("redirect-lost", "{how}"),
    "relayed": Wording("relayed", "it is relayed from {address} until it can be remounted"),
    "new handles": Wording("new-handles", f"{{address}}: {_NEW_HANDLES}, so it must be remounted"),
    "once dead": Wording(
        "", "that is done once it is idle, or its handles have been refused for {seconds} s"
    ),
    "once idle": Wording("", "", "wait: it is remounted once it is idle"),
    "draining": Wording(
        "write-unanswered",
        "{listed.address} has the same data, but {here} is another server, and may "
        "only be stalled with a write of ours in its queue",
        "if {here} is down for good, take it out of {listed.source}; otherwise the "
        "move is made once it resets the connection, or has been silent for a lease",
    ),
    "cannot move": Wording(
        "cannot-move",
        "it cannot move to {address}: {obstacle}",
        "`guestinit check {name} {address}` shows each mount's cause",
    ),
    "trunked": Wording(
        "shared-connection",
        "the kernel keeps it at {here}, with {other}",
        "unmount everything from {here} at once",
    ),
    "anchored": Wording(
        "shared-connection",
        "{listed.source} lists {address}, but it shares its connection with {anchor.name}, "
        "which {anchor.origin} keeps at {here}",
        "{release}",
    ),
    "address taken": Wording(
        "address-taken",
        "the kernel still files {other} under {address}, and would send "
        "this volume to that server; to free the address, {way}",
        "{way}",
    ),
    "forwarded": Wording(
        "address-taken",
        "{address} is forwarded, so a mount of it would reach another server",
        "give {name} another address, or take {address} out of [follow.forward]",
    ),
    "vacated": Wording(
        "address-taken",
        "the kernel still files it under {address}, where another server answers, so a new mount "
        "of {address} that would reach {here} is refused; to free the address, {way}",
        "{way}",
    ),
    "unguarded": Wording(
        "address-taken",
        "the kernel still files it under {address}, where another server answers, so a mount of "
        "{address} made since the move reaches {here} instead, and cannot be refused ({lack}); "
        "to free the address, {way}",
        "{way}",
    ),
    # Its locks
    "lock held": Wording(
        "lock-held",
        "the move to {address} waits, since it would {harm} a lock: {held}",
        "keep the old address; the move is made once the holder releases its locks for a moment",
    ),
    "stranded": Wording("locks-stranded", _STRANDED),
    "stranded and held": Wording(
        "locks-stranded",
        f"{_STRANDED}, and {{held}}",
        "let the holder release its locks, or restart it; guestinit then frees them",
    ),
    # An action has failed
    "left mounted": Wording("action-failed", "{failure}"),
    "mount failed": Wording("action-failed", "{failure}", "guestinit doctor"),
    "start failed": Wording("action-failed", "{failure}", f"correct the start hook; {_AGAIN}"),
    "unlock failed": Wording(
        "locks-stranded",
        f"{_STRANDED}, and freeing fails: {{failure}}",
        "free them on the server; {remounting} then ends this",
    ),
    "relay failed": Wording(
        "action-failed",
        "it is in use, and cannot be relayed to {address}: {failure}",
        f"remove the cause, or {_STOP_USERS}",
    ),
    "move failed": Wording("action-failed", "the move to {address} is not done: {failure}"),
    "keeps failing": Wording("", "", f"keep the old address, and run `guestinit doctor`; {_AGAIN}"),
    "in use": Wording("in-use", "{need}: {failure}", _STOP_USERS),
    "failed": Wording("action-failed", "{need}: {failure}", f"remove the cause; {_AGAIN}"),
    "remount failed": Wording(
        "{fault}", "it must be remounted from {address} ({need}), but {failure}; {way}", "{way}"
    ),
}

# Parts of those, the reasons for actions, and `check`'s findings.
PHRASES = {
    "quote": "{text}",
    "says": "{address}: {detail}",
    "lists": "{listed.source} lists {listed.address}",
    "while listed": ", while {listed.source} lists {listed.address}",
    "no address": "no source gives an address",
    "behind": "{address} has an older copy of the volume: {detail}",
    "unproven": "{address} has not proved that it has the same volume: {detail}",
    "replaced": "{address} now serves another volume",
    "not moving": "not moving to {address}: {detail}",
    "moving to": "moving to {address}",
    "asked for": "asked for",
    "renewed": _NEW_HANDLES,
    "former": "it has the volume that was mounted before this one was accepted",
    "finishing": "finishing a move",
    "reloaded": "the firewall lost or changed its redirect, as a reload does",
    "mounted again": "it is mounted again",
    "ending a relay": "to end its relay",
    "options changed": "its options changed",
    "no longer listed": "no longer listed",
    # What keeps a mount from moving
    "only remounting": "this guest can move it only by remounting",
    "only its owner": "this guest could move it only by remounting, which is for its owner to do",
    "nameless": "it was made by address; give {address} a name under [follow.names]",
    "owner remounts": "only its owner can remount it",
    "family": "a mount cannot change between IPv4 and IPv6",
    "companion": "it shares its connection with {other}, of which {address} says: {detail}",
    "paused companion": "it shares its connection with {other}, which is paused",
    "referred": "its server has referred it to {address}:{export}; list that by name",
    "security": "its server cannot be checked: {detail}",
    "trunks": "with max_connect or trunkdiscovery, some of its calls go to {addresses}",
    "unreserved locks": "with noresvport, a redirect would leave its version 3 lock calls behind",
    "locks go to": "with noresvport, its lock calls still go to {address}",
    "filed": "the kernel still files {other} under that address",
    "waits for resume": "{other} is paused, so the move would wait for `guestinit resume`",
    "waits for unpin": "{other} is pinned, so the move would wait for `guestinit unpin {other}`",
    "waits for anchor": "{anchor.name} shares the connection, so {anchor.origin} must move it too",
    "waits for lock": "the move would wait for as long as {held}",
    "left behind": "{other} would stay at {address}",
    # Steps
    "remount": "guestinit remount {other}",
    "unmount": "unmount {other}",
    "unmount first": "unmount {other}, and only then mount again from {address}",
    "unmount all": "stop guestinit, unmount {other}, and start it again",
    "unpin": "guestinit unpin {other}",
    "relist": "give {anchor.name} the new address in {anchor.origin}",
    "stop users": _STOP_USERS,
    "mend": "remove the cause, then: guestinit remount {name}",
    "force": "bring the old server back, or accept the loss: guestinit remount --force {name}",
    # What is left to do after `guestinit move`
    "edit fstab": "line {line} of {file} still has {address}; change it to {host}",
    "fstab unread": "look for {address} in {file}, which cannot be read: {failure}",
    "correct source": "see that the volumes' source ({origin}) gives the new address",
    "mind the redirect": "a redirect in the firewall now carries {paths}; after a reload of the "
    "firewall, run the daemon or this command again; mounting afresh ends the need for it",
    "mind the locks": "version 3 locks on {paths} hold, but their holders cannot release them; "
    "the daemon frees them once the holders have let go",
    "restart holder": "{lost}; restart the holder, and check the file",
}

_RENAME = "correct the name or its record, or give the address"
_NOTHING_FROM = "nothing is mounted from {address}"
_SAME_DISK = "only if it has the very disk that the old one had, as after a restart or a power cut"

# Why `guestinit move` has left a mount where it was.
UNMOVED = {
    "lookup failed": Wording("no-address", "cannot look up {host}: {failure}", _RENAME),
    "nowhere": Wording("no-address", "{host} has no address", _RENAME),
    "still there": Wording("no-address", "{host} still gives {address}", _RENAME),
    "wrong old address": Wording("not-mounted", _NOTHING_FROM, "give one that is in use: {in_use}"),
    "no mounts": Wording("not-mounted", _NOTHING_FROM, "there is no NFS mount"),
    "turned down": Wording("{fault}", "{said}"),
    "held up": Wording("{fault}", "{said}", "{way}"),
    "beyond rescue": Wording("unprotected", "{obstacle}", "unmount it, and mount it again"),
    "immovable": Wording(
        "cannot-move", "{obstacle}", "mount it again, or `guestinit pin` a listed volume"
    ),
    "unseen": Wording(
        "shared-connection",
        "it can only go along with a mount that can be seen",
        "stop what still uses it",
    ),
}
# Its next steps, for the causes that the facts give.
_RESCUE_STEPS = {
    "no-answer": "check the new address, and that firewalls let this guest through",
    "refused-export": "check the new address, and that it exports that path to this guest",
    "missing-version": "turn on the mount's NFS version at the new address",
    "another-volume": "find the address of this volume's own server",
    "older-copy": f"find the server that has the latest data; {_SAME_DISK}, add --same-disk",
    "fewer-rights": "export the volume at the new address with the options that it had",
    "unproven": f"check the new address; {_SAME_DISK}, add --same-disk; if that will not do, "
    "only unmounting and mounting it again can",
    "cannot-move": "`guestinit doctor` says how this guest can move mounts",
}

# The next steps of `guestinit check`.
CHECK_STEPS: dict["Fault", str] = {
    "no-route": "give this guest the network that {address} is on",
    "no-answer": "see that {address} is up, and that firewalls let this guest through",
    "filtered-port": "let this guest through to {address}",
    "closed-port": "see that the server listens on {address}",
    "refused-export": "export {export} to this guest at {address}",
    "missing-version": "turn on the mount's NFS version at {address}",
    "another-volume": "do not announce {address}; find the address of this volume's own server",
    "older-copy": "do not announce {address} until it has caught up; it would lose stable data",
    "fewer-rights": "export {export} to this guest at {address} with the options that it has now",
    "unproven": "see that {address} is the right server; if the volume is empty, put a file in it",
    "address-taken": "remount the mount that is named, or choose another address",
    "unprotected": "keep the old address until the volume has been remounted",
}


def unmoved(why: Why) -> Words:
    cause, reason, step = (_fill(text, why, None) for text in UNMOVED[why.topic])
    usual = _RESCUE_STEPS.get(cause) if "fault" in why.facts else None
    return Words(cause, reason, usual or step or "run this again")


def words(decision: "Decision") -> Words:
    """Every reason, with the first cause and the first step."""
    causes, reasons, steps = [], [], []
    for why in decision.why:
        cause, reason, step = (_fill(text, why, decision) for text in STANDINGS[why.topic])
        causes.append(cause)
        reasons.append(reason)
        steps.append(step)
    reason = "; ".join(filter(None, reasons))
    return Words(next(filter(None, causes), None), reason or None, next(filter(None, steps), None))


def say(fact: object, decision: Optional["Decision"] = None) -> str:
    """A Why, a list of them, or anything else that has words of its own."""
    if isinstance(fact, list):
        return "; ".join(filter(None, (say(each, decision) for each in fact)))
    if isinstance(fact, Why):
        return _fill(PHRASES.get(fact.topic) or STANDINGS[fact.topic].reason, fact, decision)
    return str(fact)


def _fill(text: str, why: Why, decision: Optional["Decision"]) -> str:
    facts = {
        name: say(fact, decision) if isinstance(fact, (Why, list)) else fact
        for name, fact in why.facts.items()
    }
    return text.format_map({**(_about(decision) if decision else {}), **facts})


def _about(decision: "Decision") -> dict[str, str]:
    name, again = decision.name, decision.is_followed and "mounting it again"
    return {
        "name": name,
        "mountpoint": decision.mountpoint,
        "here": decision.mount.address if decision.mount else "",
        "remounting": again or f"`guestinit remount {name}`",
        "accepting": again or f"`guestinit remount --force --yes {name}`",
    }
