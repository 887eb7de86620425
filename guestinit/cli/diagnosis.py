"""Checks everything that mounting and moving depend on, and names each failure's fix."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from guestinit import brands, front
from guestinit.agent.loop import Agent
from guestinit.config import Config
from guestinit.errors import GuestinitError
from guestinit.model import Check, is_address
from guestinit.plan import Decision
from guestinit.runtime.logs import span
from guestinit.status import current, documents
from guestinit.status.documents import Document

_ROOM = 1 << 20  # bytes; the agent's files are small
_SOURCE_FIXES = {
    "dns": "check the nameservers, in /etc/resolv.conf or under [dns]",
    "cloudapi": "check url, account and key under [cloudapi], and this guest's clock",
}


def examine(config: Config) -> list[Check]:
    """Changes no mount, and spends at most one fetch from each source."""
    status = current(config)
    checks = [*brands.load(config).checks(), *_folders(config), _daemon(status)]
    try:
        with front.preview(config, thorough=True) as agent:
            checks += [*_sources(agent), *_names(agent), *_volumes(agent, status)]
            problems = documents.problems(config, agent.wanted, agent.preview_addresses())
    except GuestinitError as error:
        return [*checks, Check("volumes", False, str(error), "mend the failures above first")]
    for address in status["addresses"]:
        is_well, detail = address["state"] == "attached", address["reason"] or address["state"]
        fix = None if is_well else "guestinit refresh"
        checks.append(Check(f"address {address['address']}", is_well, detail, fix))
    # The daemon has problems of its own, such as a configuration that it refused.
    problems += status["problems"] if status["daemon"] else []
    faults = dict.fromkeys((problem["subject"], problem["message"]) for problem in problems)
    return [*checks, *(Check(name, False, fault, f"correct {name}") for name, fault in faults)]


def _folders(config: Config) -> Iterator[Check]:
    for name, folder in (("state_dir", config.state_dir), ("run_dir", config.run_dir)):
        fault = _fault(folder)
        fix = f"make {folder} writable, or set {name}" if fault else None
        yield Check(name, not fault, fault or str(folder), fix)


def _fault(folder: Path) -> str:
    existing = next(filter(os.path.exists, (folder, *folder.parents)))
    if not existing.is_dir():
        return f"{existing} is not a directory"
    if os.statvfs(existing).f_flag & os.ST_RDONLY:
        return f"{existing} is on a read-only file system"
    return f"{existing} is full" if shutil.disk_usage(existing).free < _ROOM else ""


def _daemon(status: Document) -> Check:
    if status["daemon"]:
        return Check("daemon", True, "running")
    fix = "start the guestinit service, or `guestinit run`"
    return Check("daemon", False, "not running, so no move will be followed", fix)


def _sources(agent: Agent) -> Iterator[Check]:
    told = agent.sources.report()
    transport = agent.brand.transport()
    if told.error:
        fix = "check `transport` under [metadata], and try `mdata-get sdc:uuid`"
        fix = fix if os.geteuid() == 0 else "run this as root"
        yield Check("metadata", False, told.error, fix)
    elif transport == "none":
        yield Check("metadata", True, "none here, so only local volumes count")
    elif told.age is None:
        fix = "wait for the request budget to refill, and run this again"
        yield Check("metadata", False, f"{transport} has not been read yet", fix)
    else:
        yield Check("metadata", True, f"read from {transport} {span(told.age)} ago")
    for name, fix in _SOURCE_FIXES.items():
        source = told.sources.get(name)
        if source and source.error:
            yield Check(name, False, source.error, fix)
        elif source and source.fetches:
            yield Check(name, True, "it answers")


def _names(agent: Agent) -> Iterator[Check]:
    named = {each.host: each.name for each in agent.wanted.volumes if not is_address(each.host)}
    for host, volume in named.items():
        candidates = agent.observed.candidates[volume]
        found = [c.address for c in candidates.found if c.source in ("dns", "hosts")]
        detail = ", ".join(found) or "; ".join(candidates.notes) or "it has no address"
        fix = (
            None
            if found
            else f"correct the name or its record, or `guestinit pin {volume} ADDRESS`"
        )
        yield Check(f"name {host}", bool(found), detail, fix)


def _volumes(agent: Agent, status: Document) -> Iterator[Check]:
    # A daemon also knows which mounts it has tried and failed to make.
    known = {volume["name"]: volume for volume in status["volumes"] if status["daemon"]}
    for decision in agent.plan.decisions:
        if decision.state != "invalid":
            yield _volume(decision, known.get(decision.name, {}))
        if warning := agent.cannot_follow(decision):
            yield warning


def _volume(decision: Decision, known: Document) -> Check:
    name, action, mount = f"volume {decision.name}", decision.action, decision.mount
    if action:
        detail = known.get("reason") or f"a {action.kind} is due: {action.why}"
        return Check(name, False, detail, known.get("next") or "guestinit refresh")
    if mount and decision.state == "mounted":
        return Check(name, True, f"mounted, and {mount.address} answers")
    fix = decision.next or f"guestinit explain {decision.name}"
    return Check(name, False, decision.reason or decision.state, fix)
