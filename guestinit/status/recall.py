"""With no daemon: the mount table, the cached lists and the last pass's findings."""

from typing import Optional

from guestinit.addresses.floating import check_list, inputs
from guestinit.addresses.reconciler import Addresses, Outcome
from guestinit.brands.base import Brand
from guestinit.config import Config
from guestinit.model import Machine
from guestinit.plan import Decision, Observed, plan
from guestinit.plan.data import Notes
from guestinit.plan.forward import Fault, Line, Trouble
from guestinit.runtime.jobs import Jobs
from guestinit.sources.gather import Caller, Sources
from guestinit.status import documents, forwards
from guestinit.status.documents import Status, VolumeStatus
from guestinit.volumes.claims import Claims
from guestinit.volumes.names import Names
from guestinit.volumes.wanted import complete


def recall(config: Config, brand: Brand, machine: Machine, last: Optional[Status]) -> Status:
    unused = Jobs(lambda: None)  # nothing is fetched
    sources = Sources(config, machine, brand.transport(), Caller.COMMAND, unused, check_list)
    report = sources.report()
    table = brand.survey()
    claims, config = Claims(config, machine), Names(config, machine).added_to(config)
    wanted = complete(config, brand, sources.wanted(), table, claims)
    observed = Observed(table, notes=Notes(claims.by_path, claims.aliases), paused=config.paused)
    decisions = plan(wanted, observed).decisions
    earlier = {(v["name"], v["mountpoint"]): v for v in last["volumes"]} if last else {}
    addresses = Outcome()
    if config.addresses_enabled:
        addresses = Addresses(config, brand.address_backend).preview(*inputs(sources, table))
    problems = documents.problems(config, wanted, addresses)
    if not (wanted.complete or problems or report.error):
        message = "it has not been read yet; `guestinit refresh` reads it"
        problems.append({"subject": "metadata", "message": message})
    volumes = [_recall(d, earlier.get((d.name, d.mountpoint))) for d in decisions]
    for volume in volumes:
        if volume["pending"]:  # and nobody is there to make the move
            volume["overdue"] = True
    lines = (
        Line(at, name, fault=Fault(Trouble.NO_DAEMON)) for at, name in config.follow.forward.items()
    )
    forwarded = forwards.statuses(lines, table, decisions)
    status = documents.status(
        brand.name, volumes, addresses.statuses, problems, report, table, forwarded
    )
    return {**status, "age": last["age"] if last else None}


def _recall(decision: Decision, earlier: Optional[VolumeStatus]) -> VolumeStatus:
    """The last pass's word on a volume holds while the mount table agrees with it."""
    if decision.state == "waiting":
        decision = decision.because("not mounted")
    # With nobody to ask its server, no answer is awaited.
    entry = documents.volume_status(decision._replace(trouble=bool(decision.trouble)))
    if decision.state not in ("mounted", "waiting") or earlier is None:
        return entry
    is_lasting = earlier["state"] in ("unreachable", "stale", "blocked", "waiting")
    is_lasting |= earlier["state"] == "mounted" and earlier["ready"]
    is_lasting &= earlier["lost_locks"] == decision.locks.lost
    return earlier if is_lasting and earlier["address"] == entry["address"] else entry
