"""crash.py before|after MODULE:FUNCTION ARGUMENT...: runs guestinit, and kills it at that call."""

import importlib
import os
import signal
import sys

from guestinit.cli import main

when, target = sys.argv[1:3]
module, _, dotted = target.partition(":")
*owners, name = dotted.split(".")
owner = importlib.import_module(module)
for step in owners:
    owner = getattr(owner, step)
original, agent = getattr(owner, name), os.getpid()


def fatal(*arguments, **options):
    if when == "after":
        original(*arguments, **options)
    os.kill(agent, signal.SIGKILL)
    os._exit(1)  # if this is one of its children


setattr(owner, name, fatal)
del sys.argv[1:3]
main()
