"""What would happen if an address were announced for a volume: `guestinit check`."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, Optional, Union

from guestinit.model import (
    PIN,
    Answer,
    Candidate,
    Candidates,
    Finding,
    Mount,
    Question,
    Verdict,
    Volume,
    Wanted,
    Why,
    is_same_family,
)
from guestinit.plan.causes import Fault, fault, why
from guestinit.plan.data import Observed
from guestinit.plan.facts import Facts, export_question, where
from guestinit.plan.leftovers import is_no_obstacle
from guestinit.plan.locks import in_the_way


class Trial(NamedTuple):
    """How one mount, or a volume that is not mounted, fares at the address."""

    mountpoint: str
    export: str
    port: int
    cause: Optional[Fault] = None
    detail: Union[str, Why] = ""
    has_new_handles: bool = False
    server: Answer = "unknown"


class Rehearsal(NamedTuple):
    questions: tuple[Question, ...]
    trials: tuple[Trial, ...] = ()  # the volume's own first; none until every answer is in
    action: Optional[Literal["mount", "move", "remount"]] = None  # None if it is there already
    warnings: tuple[Why, ...] = ()


def rehearse(wanted: Wanted, observed: Observed, volume: Volume, address: str) -> Rehearsal:
    # Volumes that are listed alike would be announced together.
    alike = (v.name for v in wanted.volumes if v == volume or v.host == volume.host)
    announced = dict.fromkeys(alike, Candidates((Candidate(address, "check"),)))
    facts = Facts(wanted, observed._replace(candidates={**observed.candidates, **announced}))
    mount = facts.mount_at.get(volume.mountpoint)
    if mount is None or not facts.volume_of(mount):
        trial = _try_export(facts, volume, address)
        trials = (_unless_taken(facts, trial, address, None),) if trial else ()
        return Rehearsal(tuple(facts.questions), trials, "mount")

    here = facts.finding_on(mount, mount.address)
    is_relayed = facts.may_relay(mount, address, not here or here.verdict.is_acceptable)
    is_live = bool(mount.group) and is_same_family(address, mount.address)
    is_live |= is_relayed and observed.busy.get(mount.mountpoint, False)
    others = facts.sharing(mount)[1:] if is_live else []
    is_same_server = bool((proof := facts.finding_on(mount, address)) and proof.is_same_server)
    dead = {other: is_no_obstacle(facts, other, address, is_same_server) for other in others}
    others = [other for other in others if not dead[other]]
    own, *rest = tried = [_try_mount(facts, m, address, is_same_server) for m in (mount, *others)]
    if own is None or None in (*tried, *dead.values()):
        return Rehearsal(tuple(facts.questions))
    action: Optional[Literal["move", "remount"]] = "move" if address != mount.address else None
    if own.has_new_handles or (action and not is_live):
        action, own = "remount", _unless_taken(facts, own, address, mount)
        if volume.is_followed and not (own.cause or own.has_new_handles):
            own = own._replace(cause="unprotected", detail=why("owner remounts"))
    warnings = tuple(_warnings(facts, volume, mount, address, action))
    return Rehearsal(tuple(facts.questions), (own, *filter(None, rest)), action, warnings)


def _try_export(facts: Facts, volume: Volume, address: str) -> Optional[Trial]:
    if (found := facts.ask_about_export(volume, address)) is None:
        return None
    trial = Trial(volume.mountpoint, volume.export, volume.port, server=found.answer)
    is_renewed = found.verdict is Verdict.DIFFERENT and facts.accepts_new_handles(volume, address)
    is_known = found.verdict.is_acceptable and not found.detail  # or has never been seen
    return trial if found.offer and (is_known or is_renewed) else _failed(trial, found)


def _try_mount(facts: Facts, mount: Mount, address: str, is_same_server: bool) -> Optional[Trial]:
    """A server refuses the handles of an export that it will not give us, as it does another
    volume's. Only asking for the export by its path tells the two apart."""
    volume, trial = facts.volume_of(mount), Trial(mount.mountpoint, mount.export, mount.port)
    proof = export = facts.ask_about_mount(mount, address)
    if volume:
        question = export_question(volume, address, ())._replace(port=mount.port)
        export = facts.ask(
            question._replace(versions=(mount.version,), new_security=mount.security)
        )
    elif mount.mountpoint:
        question = Question(address, mount.port, "", mount.export, (mount.version,))
        export = facts.ask(question._replace(new_security=mount.security))
    if proof is None or export is None:
        return None
    trial = trial._replace(server=proof.answer)
    if proof.verdict is Verdict.SILENT or proof.lacks_version:
        return _failed(trial, proof)
    # Somebody else's mount may be of a folder that cannot be mounted by itself.
    is_needed = (volume and not volume.is_followed) or not proof.verdict.is_acceptable
    if is_needed and not export.offer:
        return _failed(trial, export)
    if proof.verdict is Verdict.DIFFERENT and volume and facts.accepts_new_handles(volume, address):
        return trial._replace(has_new_handles=True)
    return trial if facts.is_enough(mount, proof, is_same_server) else _failed(trial, proof)


def _failed(trial: Trial, finding: Finding) -> Trial:
    return trial._replace(cause=fault(finding), detail=finding.detail)


def _unless_taken(facts: Facts, trial: Trial, address: str, replacing: Optional[Mount]) -> Trial:
    if trial.cause or not (rival := facts.rival_at(address, replacing)):
        return trial
    return trial._replace(cause="address-taken", detail=why("filed", other=where(rival)))


def _warnings(
    facts: Facts, volume: Volume, mount: Mount, address: str, action: Optional[str]
) -> Iterator[Why]:
    """What would delay the move, or be left behind by it."""
    if action is None:
        return
    group = facts.sharing(mount) if action == "move" else [mount]
    for each in filter(None, map(facts.volume_of, group)):
        if facts.is_paused(each.name):
            yield why("waits for resume", other=each.name)
    if volume.origin == PIN and volume.host != address:
        yield why("waits for unpin", other=volume.name)
    if action == "move":
        for anchor in facts.anchors(volume, mount):
            yield why("waits for anchor", anchor=anchor)
        proof = facts.finding_on(mount, address)
        if held := in_the_way(facts.observed.table, group, bool(proof and proof.is_same_server)):
            yield why("waits for lock", held=held)
    devices = {member.device for member in group}
    for other in facts.observed.table.nfs:
        follows = (listed := facts.volume_of(other)) and facts.lists(listed, address)
        if other.address == mount.address != address and not (other.device in devices or follows):
            yield why("left behind", other=where(other), address=mount.address)
