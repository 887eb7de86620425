"""Checks everything that mounting and moving depend on, and names each failure's fix."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Optional

import click

from guestinit import brands
from guestinit.agent.loop import Agent
from guestinit.cli import driving, moving, output
from guestinit.cli.common import json_option, load
from guestinit.config import Config
from guestinit.errors import GuestinitError
from guestinit.model import Check, Mount, is_address, is_same_family
from guestinit.plan import Decision, others
from guestinit.runtime.logs import span
from guestinit.status import current, documents, unwatched
from guestinit.status.documents import Status, VolumeStatus
from guestinit.status.sentences import say, words

_ROOM = 1 << 20  # bytes; the agent's files are small
_SOURCE_FIXES = {
    "dns": "check the nameservers, in /etc/resolv.conf or under [dns]",
    "cloudapi": "check url, account and key under [cloudapi], and this guest's clock",
}


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Check everything that mounting and moving depend on.

    Checks tools, kernel support, init wiring, metadata, DNS and each volume's server, and names the
    fix for each failure. A warning has a fix too, and leaves the exit code alone. Changes nothing.

    \b
    Example:
      guestinit doctor
    """
    checks = [c._replace(fix=None) if c.ok and not c.warning else c for c in examine(load())]
    failures = [check for check in checks if not check.ok]
    if as_json:
        health = "degraded" if failures else "ok"
        listed = [check._asdict() for check in checks]
        output.emit_json({"format": 1, "health": health, "checks": listed})
    else:
        marks = ["warn" if c.warning else "ok" if c.ok else "FAIL" for c in checks]
        output.table([(mark, c.name, c.detail) for mark, c in zip(marks, checks)], coloured=0)
        if to_fix := [*failures, *(check for check in checks if check.warning)]:
            output.say("", "To fix:", *(f"  {c.name}: {c.fix or c.detail}" for c in to_fix))
    output.exit_if_unwell(failures)


def examine(config: Config) -> list[Check]:
    """Changes no mount, and spends at most one fetch from each source."""
    status = current(config)
    checks = [*brands.load(config).checks(), *_folders(config), _daemon(status)]
    try:
        with driving.preview(config, thorough=True) as agent:
            checks += [*_sources(agent), *_names(agent), *_volumes(agent, status), *_others(agent)]
            problems = documents.problems(config, agent.wanted, agent.preview_addresses())
    except GuestinitError as error:
        return [*checks, Check("volumes", False, str(error), "mend the failures above first")]
    for address in status["addresses"]:
        is_well, detail = address["state"] == "attached", address["reason"] or address["state"]
        checks.append(Check(f"address {address['address']}", is_well, detail, "guestinit refresh"))
    for forward in status["forwards"]:
        name, fault = f"forward {forward['address']}", forward["reason"]
        detail = fault or f"new mounts go to {forward['target']}, for {forward['name']}"
        checks.append(Check(name, not fault, detail, forward["next"]))
    # The daemon has problems of its own, such as a configuration that it refused.
    problems += status["problems"] if status["daemon"] else []
    faults = dict.fromkeys((problem["subject"], problem["message"]) for problem in problems)
    return [*checks, *(Check(name, False, fault, f"correct {name}") for name, fault in faults)]


def _folders(config: Config) -> Iterator[Check]:
    for name, folder in (("state_dir", config.state_dir), ("run_dir", config.run_dir)):
        fault = _fault(folder)
        yield Check(name, not fault, fault or str(folder), f"make {folder} writable, or set {name}")


def _fault(folder: Path) -> str:
    existing = next(filter(os.path.exists, (folder, *folder.parents)))
    if not existing.is_dir():
        return f"{existing} is not a directory"
    if os.statvfs(existing).f_flag & os.ST_RDONLY:
        return f"{existing} is on a read-only file system"
    return f"{existing} is full" if shutil.disk_usage(existing).free < _ROOM else ""


def _daemon(status: Status) -> Check:
    detail = "running" if status["daemon"] else "not running, so no move will be followed"
    return Check("daemon", status["daemon"], detail, "start the service, or `guestinit run`")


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
        if (source := told.sources.get(name)) and (source.error or source.fetches):
            yield Check(name, not source.error, source.error or "it answers", fix)


def _names(agent: Agent) -> Iterator[Check]:
    listed = (volume for volume in agent.wanted.volumes if not volume.is_followed)
    named = {each.host: each.name for each in listed if not is_address(each.host)}
    for host, volume in named.items():
        candidates = agent.observed.candidates[volume]
        found = [c.address for c in candidates.found if c.source in ("dns", "hosts", "resolver")]
        detail = ", ".join(found) or "; ".join(candidates.notes) or "it has no address"
        fix = f"correct the name or its record, or `guestinit pin {volume} ADDRESS`"
        yield Check(f"name {host}", bool(found), detail, fix)


def _volumes(agent: Agent, status: Status) -> Iterator[Check]:
    # A daemon also knows which mounts it has tried and failed to make.
    known = {volume["name"]: volume for volume in status["volumes"] if status["daemon"]}
    for decision in agent.plan.decisions:
        if decision.state != "invalid":
            yield _volume(decision, known.get(decision.name))
        if warning := agent.cannot_follow(decision):
            yield warning


def _others(agent: Agent) -> Iterator[Check]:
    """The mounts that are no volume's, and that no volume would take along."""
    settings, table = agent.names.added_to(agent.config).follow, agent.observed.table
    taken_along = {d.mount.group for d in agent.plan.decisions if d.mount and d.mount.group}
    unlisted = others.unlisted(agent.wanted, table, agent.claims.by_path)
    silent, successor = unwatched.silences(unlisted), cache(partial(_successor, agent.config))
    for mount in unlisted:
        host = others.name_behind(mount, settings, table)
        if mount in silent:
            yield _hung(mount, silent[mount], successor(host, mount.address))
            continue
        if mount.group in taken_along or others.is_excluded(mount, settings):
            continue
        steps = [] if settings.enabled else ["`enabled = true` under [follow]"]
        if not host:
            steps.append(f'`"{others.made_with(mount)}" = "ITS NAME"` under [follow.names]')
        if steps:
            detail = f"unprotected: it will hang if {others.made_with(mount)} moves"
            yield Check(
                f"mount {mount.mountpoint}", True, detail, f"set {' and '.join(steps)}", True
            )


def _hung(mount: Mount, silence: str, new: str) -> Check:
    fix = f"if its server has moved: guestinit move {mount.address} {new or 'NEW-ADDRESS'}"
    return Check(f"mount {mount.mountpoint}", False, f"hung: {mount.address}: {silence}", fix)


def _successor(config: Config, host: str, old: str) -> str:
    """Another address of the same family, if the name that a mount was made with gives one."""
    with suppress(GuestinitError):
        found = moving.addresses_of(config, host) if host else ()
        return next((new for new in found if new != old and is_same_family(new, old)), "")
    return ""


def _volume(decision: Decision, known: Optional[VolumeStatus]) -> Check:
    name, action, mount = f"volume {decision.name}", decision.action, decision.mount
    said = words(decision)
    if action and mount and mount.is_relayed and documents.is_settled(decision):
        fix = f"stop what uses {decision.mountpoint} for a moment, or give the volume hooks"
        return Check(name, True, said.reason or say(action.why), fix, warning=True)
    if action:
        reason, step = (known["reason"], known["next"]) if known else (None, None)
        detail = reason or f"a {action.kind} is due: {say(action.why)}"
        return Check(name, False, detail, step or "guestinit refresh")
    if decision.unprotected and documents.is_settled(decision):
        fix = "keep its server's address, or remount it after a move"
        return Check(name, True, said.reason or say(decision.unprotected), fix, warning=True)
    if mount and documents.is_settled(decision):
        return Check(name, True, f"mounted, and {mount.address} answers")
    fix = said.step or f"guestinit explain {decision.name}"
    return Check(name, False, documents.reason(decision) or decision.state, fix)
