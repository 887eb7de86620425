"""Runs nft, for the tables that are ours."""

from guestinit.errors import GuestinitError
from guestinit.runtime import child

FAMILIES = ("ip", "ip6")
_TIMEOUT = 10


def run(failure: str, script: str) -> str:
    """A script is one transaction. `failure` begins the message if nft refuses it."""
    # In pieces, since the length of one argument is limited.
    result = child.run(["nft", *script.splitlines(keepends=True)], _TIMEOUT, "nft")
    if result.status:
        cause = result.output.partition("\n")[0] or f"exit status {result.status}"
        raise GuestinitError(f"{failure}: {cause}")
    return result.output


def family(address: str) -> str:
    return "ip6" if ":" in address else "ip"


def span(ports: range) -> str:
    return f"{ports[0]}-{ports[-1]}"
