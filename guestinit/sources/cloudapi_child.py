"""Asks CloudAPI from a new interpreter, as TLS and cryptography would double the daemon's size."""

import json
import sys
from pathlib import Path

from guestinit import child
from guestinit.config import CloudApiSettings
from guestinit.sources import cloudapi_client
from guestinit.sources.cloudapi_client import CloudApiError

STARTUP = 20.0  # seconds, beyond the request's own deadline

# It finds its modules where we do, and not in whatever the current directory is.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import main; main(sys.argv[1])"


def list_volumes(settings: CloudApiSettings) -> dict[str, tuple[str, str]]:
    argv = [sys.executable, "-c", _PROGRAM, json.dumps(settings._asdict(), default=str), *sys.path]
    result = child.run(argv, cloudapi_client.TIMEOUT + STARTUP, "asking CloudAPI")
    try:
        # Libraries' warnings share the output, so the reply is the line that is marked.
        reply = json.loads(result.output.split("\nreply ")[1].partition("\n")[0])
    except (IndexError, ValueError):
        raise CloudApiError(f"asking CloudAPI ended with status {result.status}") from None
    if "error" in reply:
        raise CloudApiError(reply["error"], reply["retry_after"])
    return {name: (address, export) for name, (address, export) in reply["volumes"].items()}


def main(argument: str) -> None:
    fields = json.loads(argument)
    fields.update({name: Path(fields[name]) for name in ("key", "ca_file") if fields[name]})
    reply: dict[str, object]
    try:
        reply = {"volumes": cloudapi_client.list_volumes(CloudApiSettings(**fields))}
    except CloudApiError as error:
        reply = {"error": str(error), "retry_after": error.retry_after}
    print("done\nreply", json.dumps(reply), flush=True)
