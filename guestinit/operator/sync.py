"""One pass: read the volumes, find the guests that are out of date, and update them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple, Optional, Union

from guestinit.errors import GuestinitError
from guestinit.model import Problem
from guestinit.operator.client import Client, Pace
from guestinit.operator.rewrite import Rewrite, rewrite
from guestinit.operator.update import Update, Updater
from guestinit.operator.vmapi import Guest, Vmapi
from guestinit.operator.volapi import Catalog
from guestinit.runtime.web import WebError

# Passes items through while it shows how far along they are: (items, label, how many).
Progress = Callable[[Iterable[Any], str, Optional[int]], Iterable[Any]]

# A guest that is being provisioned gets a fresh address from its own workflow.
_OUT_OF_REACH = ("provisioning", "failed", "destroyed")


class Options(NamedTuple):
    volapi: str
    vmapi: str
    vm: Optional[str] = None
    dry_run: bool = False
    owner_key: bool = False
    accept_replaced: bool = False
    rate: float = 10
    parallel: int = 4
    job_timeout: float = 330  # a little over the limit of VMAPI's own update workflow


@dataclass
class Report:
    """Filled in as the pass goes, so it holds whatever was done before a failure or a signal."""

    dry_run: bool = False
    checked: int = 0
    updates: list[Update] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    error: Optional[str] = None  # why the pass did not finish
    retry_after: Optional[float] = None

    @property
    def needs_attention(self) -> bool:
        return bool(self.problems) or any(
            update.state not in ("updated", "current") for update in self.updates
        )

    def document(self) -> dict[str, object]:
        updates = [
            {**vars(update), "changes": [change._asdict() for change in update.changes]}
            for update in self.updates
        ]
        problems = [problem._asdict() for problem in self.problems]
        return {"format": 1, **vars(self), "updates": updates, "problems": problems}


def sync(options: Options, report: Report, progress: Progress = lambda items, *_: items) -> None:
    pace = Pace(options.rate)
    catalog = Catalog(Client("VOLAPI", options.volapi, pace))
    vmapi = Vmapi(Client("VMAPI", options.vmapi, pace), options.owner_key)

    def decide(guest: Guest) -> Rewrite:
        if guest.state in _OUT_OF_REACH:
            return Rewrite()
        return rewrite(guest, catalog.find, options.accept_replaced)

    report.dry_run = options.dry_run
    try:
        for guest in progress(_guests(options, catalog, vmapi), "Checking", None):
            if isinstance(guest, Problem):
                report.problems.append(guest)
                continue
            fix = decide(guest)
            report.checked += 1
            report.problems += fix.problems
            if fix.changes:
                report.updates.append(Update(guest.uuid, fix.changes))
        if report.updates and not options.dry_run:
            updater = Updater(vmapi, decide, options.parallel, options.job_timeout)
            for _ in progress(updater.run(report.updates), "Updating", len(report.updates)):
                pass
    except GuestinitError as error:
        report.error = str(error)
        report.retry_after = error.retry_after if isinstance(error, WebError) else None


def _guests(options: Options, catalog: Catalog, vmapi: Vmapi) -> Iterable[Union[Guest, Problem]]:
    if options.vm:
        guest = vmapi.guest(options.vm)
        if guest.state in _OUT_OF_REACH:
            raise GuestinitError(f"VM {guest.uuid} cannot be updated: its state is {guest.state}")
        return [guest]
    users = catalog.read_all()
    # VOLAPI knows nothing of guests that list a volume only in the owner's key.
    return vmapi.guests(None if options.owner_key else users)
