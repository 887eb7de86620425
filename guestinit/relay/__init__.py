"""Keeps a zone's files open: the old address goes on the loopback, and is relayed to the new."""

import os
import sys

# One relay serves the zone, so this is no setting. It needs no configuration to start again.
FOLDER = "var/run/guestinit-relay"


def become() -> None:
    """Turns this process into the relay: a new interpreter, which sheds all that we have loaded."""
    program = os.path.join(os.path.dirname(__file__), "process.py")
    os.execv(sys.executable, [sys.executable, "-IS", program, f"/{FOLDER}"])
