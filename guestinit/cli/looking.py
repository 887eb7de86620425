"""The commands that change nothing."""

import click

from guestinit.cli import output, progress, report
from guestinit.cli.common import Load, json_option, names_of, volume_argument
from guestinit.inputs.text import quote
from guestinit.status import current
from guestinit.status.documents import Explanation, Plan, Row, needs_attention


@click.command()
@json_option
@click.pass_obj
def status(load: Load, as_json: bool) -> None:
    """Show each volume's state, and what to do about it.

    Asks no source and touches no mount, so it answers even when every server is dead. Needs
    neither root nor the daemon. With the daemon stopped it calls each server once, and exits 3 if
    one is silent or a mount depends on the daemon.

    \b
    Example:
      guestinit status --json
    """
    config = load()
    now = current(config)
    if not now["daemon"]:
        from guestinit.status.unwatched import examined

        now = examined(config, now)
    elif config.overrides_error and all(p["subject"] != "overrides" for p in now["problems"]):
        # The daemon reads the file only when it is told to.
        now["problems"].append({"subject": "overrides", "message": config.overrides_error})
        now["health"] = "degraded"
    report.finish(now, as_json)


@click.command()
@json_option
@click.pass_obj
def plan(load: Load, as_json: bool) -> None:
    """Show what is wanted and what would be done.

    Changes no mount or address. Reads metadata within the request budget.

    \b
    Example:
      guestinit --config ./trial.toml plan
    """
    from guestinit import front

    config = load()
    with progress.shown("asking sources and servers"):
        result = front.plan(config)
    if as_json:
        output.emit_json(result)
    else:
        _show_plan(result)
    output.exit_if_unwell(result["problems"] or result["held"])


@click.command()
@volume_argument
@json_option
@click.pass_obj
def explain(load: Load, volume: str, as_json: bool) -> None:
    """Show why a volume is where it is.

    Lists what each source says, each candidate address, why it was taken or passed over, and what
    happens next.

    \b
    Examples:
      guestinit explain data
      guestinit explain /mnt/data
    """
    from guestinit import front

    config = load()
    with progress.shown("asking sources and servers"):
        (volume,) = names_of(config, [volume], may_fetch=True)
        result = front.explain(config, volume)
    if as_json:
        output.emit_json(result)
    else:
        _show_explanation(result)
    output.exit_if_unwell(needs_attention(result["volume"]))


def _show_plan(result: Plan) -> None:
    columns = ("name", "nfsvolume", "mountpoint", "mode", "options", "origin")
    rows = [[volume[column] or None for column in columns] for volume in result["volumes"]]
    if rows:
        output.table([("VOLUME", *map(str.upper, columns[1:])), *rows])
    else:
        output.say("No volumes are wanted.")
    output.say("", "Would do:" if result["actions"] else _nothing(result))
    for action in result["actions"]:
        if "volume" in action:
            output.say(f"  {action['action']} {action['volume']} ({action['address']})")
        else:
            output.say(f"  {action['action']} {action['address']} ({action['interface']})")
    if result["held"]:
        output.say("", "Held back:")
        output.table([(f"  {h['volume']}", h["state"], h["reason"]) for h in result["held"]], 1)
    if result["problems"]:
        output.say(
            "", "Problems:", *(f"  {p['subject']}: {p['message']}" for p in result["problems"])
        )


def _nothing(result: Plan) -> str:
    return "Nothing can be done yet." if result["held"] else "Nothing to do."


def _show_explanation(result: Explanation) -> None:
    volume, wanted = result["volume"], result["wanted"]
    place = f" at {volume['address']}" if volume["address"] else ""
    reason = f": {volume['reason']}" if volume["reason"] else ""
    output.say(f"{volume['name']} is {volume['state']}{place}{reason}")
    if wanted:
        options = ",".join(filter(None, (wanted["mode"], wanted["options"])))
        output.say(f"Wanted: {wanted['nfsvolume']} on {wanted['mountpoint']} ({options})")
    sources = [
        (f"  {source['origin']}", " ".join(f"{k}={quote(v)}" for k, v in source["fields"].items()))
        for source in result["sources"]
    ]
    if volume.get("followed"):
        output.say("", "Somebody else mounted it, and guestinit follows it.")
    else:
        output.say("", "Sources, weakest first:" if sources else "No source lists it.")
    output.table(sources)
    candidates = [
        (f"  {c['address']}", c["source"], c["verdict"], c.get("server"), _outcome(c))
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
