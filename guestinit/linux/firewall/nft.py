"""Runs nft, and spells things as it does."""

import json
from typing import Any

from guestinit.errors import GuestinitError
from guestinit.runtime import child

FAMILIES = ("ip", "ip6")
_TIMEOUT = 10


def run(failure: str, script: str, *options: str) -> str:
    """A script is one transaction. `failure` begins the message if nft refuses it."""
    # In pieces, since the length of one argument is limited.
    result = child.run(["nft", *options, *script.splitlines(keepends=True)], _TIMEOUT, "nft")
    if result.status:
        cause = result.output.partition("\n")[0] or f"exit status {result.status}"
        raise GuestinitError(f"{failure}: {cause}")
    return result.output


def listing(what: str, kind: str) -> list[dict[str, Any]]:
    """The objects of one kind that `nft list` shows. Its warnings come first."""
    output = run("the firewall is unknown, since `nft list` failed", f"list {what}", "--json")
    return [each[kind] for each in json.loads(output.splitlines()[-1])["nftables"] if kind in each]


def deletion(table: str) -> str:
    """To delete what is not there would fail."""
    return f"add table {table}\ndelete table {table}\n"


def family(address: str) -> str:
    return "ip6" if ":" in address else "ip"


def span(ports: range) -> str:
    return f"{ports[0]}-{ports[-1]}"
