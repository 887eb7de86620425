"""The commands that work out what is, or would be, and change nothing."""

import os
from pathlib import Path

import click

from guestinit import status
from guestinit.agent import check as checking
from guestinit.agent import requests
from guestinit.cli import driving, output
from guestinit.cli.common import address_argument, json_option, load, names_of, volume_argument
from guestinit.config import Config
from guestinit.inputs import fstab, text
from guestinit.status import documents
from guestinit.status.documents import Explanation, Plan, Row, Verification

_FSTAB = "/etc/vfstab" if os.path.exists("/etc/vfstab") else "/etc/fstab"
_SERVERS = {
    "same-server": "the server that the mount is using, still running",
    "same-data": "not known to be the server in use, and has the same data, lacking nothing",
}


@click.command()
@volume_argument
@address_argument
@json_option
def check(volume: str, address: str, as_json: bool) -> None:
    """Find out whether a volume could move to an address.

    Runs the whole proof, for every mount that would go along, and changes nothing. Exits 0 if the
    address would do, and 3 with the reason if not.

    \b
    Example:
      guestinit check data 192.0.2.11
    """
    config = load()
    (volume,) = names_of(config, [volume], may_fetch=True)
    rehearse(config, volume, address, as_json)


def rehearse(config: Config, volume: str, address: str, as_json: bool = False) -> None:
    with driving.onlooker(config, f"asking {address}") as agent:
        result = checking.check(agent, volume, address)
    output.present(result, _show_verification, as_json)
    output.exit_if_unwell(not result["ok"])


@click.command()
@json_option
def plan(as_json: bool) -> None:
    """Show what is wanted and what would be done.

    Changes no mount or address. Reads metadata within the request budget.

    \b
    Example:
      guestinit --config ./trial.toml plan
    """
    with driving.preview(load()) as agent:
        addresses = agent.preview_addresses()
        problems = documents.problems(agent.config, agent.wanted, addresses)
        error = agent.sources.report().error
        if error and not any(error in problem["message"] for problem in problems):
            problems.append({"subject": "metadata", "message": error})
        result = documents.plan(agent.wanted, agent.plan.decisions, addresses, problems)
    output.present(result, _show_plan, as_json)
    output.exit_if_unwell(result["problems"] or result["held"])


@click.command()
@volume_argument
@json_option
def explain(volume: str, as_json: bool) -> None:
    """Show why a volume is where it is.

    Lists what each source says, each candidate address, why it was taken or passed over, and what
    happens next.

    \b
    Examples:
      guestinit explain data
      guestinit explain /mnt/data
    """
    config = load()
    (name,) = names_of(config, [volume], may_fetch=True)
    with driving.preview(config, thorough=True) as agent:
        decision = requests.decision_on(agent, name)
        # A daemon also knows what it has tried.
        now = status.current(config)
        told = (entry for entry in now["volumes"] if now["daemon"] and entry["name"] == name)
        entry = next(told, agent.journal.status_of(decision))
        listings, warning = agent.sources.listings(name), agent.cannot_follow(decision)
        result = documents.explanation(decision, agent.observed, entry, listings, warning)
    output.present(result, _show_explanation, as_json)
    output.exit_if_unwell(documents.needs_attention(result["volume"]))


@click.command("import-fstab")
@click.argument("file", type=click.Path(path_type=Path, readable=False), default=_FSTAB)
def import_fstab(file: Path) -> None:
    """Print [[volume]] entries for the NFS lines of an fstab.

    Reads FILE, or standard input for "-", or else /etc/fstab or /etc/vfstab, and changes nothing.
    Once the entries are in place, take those lines out of the file. Exits 3 if an NFS line could
    not be converted.

    \b
    Example:
      guestinit import-fstab > /etc/guestinit/conf.d/fstab.toml
    """
    with text.reading(file), click.open_file(str(file), "rb") as stream:
        result = fstab.convert(text.decode(stream.read(text.MOST_BYTES + 1)))
    # TOML is UTF-8 whatever the locale says.
    click.echo(result.toml().encode(), nl=False)
    for remark in (*result.notes, *result.faults):
        output.note(f"{file}: {remark}")
    output.exit_if_unwell(result.faults)
    if not result.tables:
        output.note(f"{file}: no NFS line to import")


def _show_verification(result: Verification) -> None:
    name, address, strategy = result["volume"], result["address"], result["strategy"]
    if not result["ok"]:
        output.say(f"{name} cannot use {address} ({result['cause']}): {result['reason']}")
        output.say(f"  next: {result['next']}")
    elif strategy is None:
        output.say(f"{name} is at {address} already, and the proof holds.")
    elif strategy == "mount":
        output.say(f"{name} is not mounted, and can be mounted from {address}.")
    else:
        files = "Files stay open" if result["files_stay_open"] else "No file may be open then"
        output.say(f"{name} can move to {address}, by {strategy}. {files}.")
    if result["server"] in _SERVERS:
        output.say(f"{address} is {_SERVERS[result['server']]}.")
    if result["mounts"][1:]:
        output.say("", "These mounts move together:")
        output.table(
            [
                (f"  {m['mountpoint'] or '(another namespace)'}", m["cause"] or "ok", m["detail"])
                for m in result["mounts"]
            ]
        )
    output.say(*(f"Warning: {warning}" for warning in result["warnings"]))


def _show_plan(result: Plan) -> None:
    columns = ("name", "nfsvolume", "mountpoint", "mode", "options", "origin")
    rows = [[volume[column] or None for column in columns] for volume in result["volumes"]]
    if rows:
        output.table([("VOLUME", *map(str.upper, columns[1:])), *rows])
    else:
        output.say("No volumes are wanted.")
    nothing = "Nothing can be done yet." if result["held"] else "Nothing to do."
    output.say("", "Would do:" if result["actions"] else nothing)
    for action in result["actions"]:
        if "volume" in action:
            output.say(f"  {action['action']} {action['volume']} ({action['address']})")
        else:
            output.say(f"  {action['action']} {action['address']} ({action['interface']})")
    if result["held"]:
        output.say("", "Held back:")
        output.table([(f"  {h['volume']}", h["state"], h["reason"]) for h in result["held"]], 1)
    if result["problems"]:
        output.say("", "Problems:")
        output.say(*(f"  {p['subject']}: {p['message']}" for p in result["problems"]))


def _show_explanation(result: Explanation) -> None:
    volume, wanted = result["volume"], result["wanted"]
    place = f" at {volume['address']}" if volume["address"] else ""
    reason = f": {volume['reason']}" if volume["reason"] else ""
    output.say(f"{volume['name']} is {volume['state']}{place}{reason}")
    if wanted:
        options = ",".join(filter(None, (wanted["mode"], wanted["options"])))
        output.say(f"Wanted: {wanted['nfsvolume']} on {wanted['mountpoint']} ({options})")
    sources = [
        (
            f"  {source['origin']}",
            " ".join(f"{k}={text.quote(v)}" for k, v in source["fields"].items()),
        )
        for source in result["sources"]
    ]
    if volume["followed"]:
        output.say("", "Somebody else mounted it, and guestinit follows it.")
    else:
        output.say("", "Sources, weakest first:" if sources else "No source lists it.")
    output.table(sources)
    candidates = [
        (f"  {c['address']}", c["source"], c["verdict"], c["server"], _outcome(c))
        for c in result["candidates"]
    ]
    output.say("", "Candidates:" if candidates else "No address is known for it.")
    if candidates:
        output.table([("  ADDRESS", "SOURCE", "VERDICT", "SERVER", "OUTCOME"), *candidates])
    output.say(*(f"  {note}" for note in result["notes"]))
    for warning in result["warnings"]:
        output.say("", f"Warning: a move would not be followed, since {warning['detail']}")
        output.say(f"  To fix: {warning['fix']}")
    output.say("", f"Next: {result['next']}")


def _outcome(candidate: Row) -> str:
    return str(candidate["outcome"]) + (f" ({candidate['detail']})" if candidate["detail"] else "")
