"""`python -m tests.lab shell [SCRIPT]`: a Python prompt, or a script, with a booted `lab`."""

import argparse
import code
import runpy

from tests.lab.image import ensure_image
from tests.lab.lab import Lab
from tests.lab.machine import choose_accelerator, host_lock
from tests.lab.waiting import say


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.lab")
    parser.add_argument("action", choices=["shell", "image"], help="`image` only builds it")
    parser.add_argument("script", nargs="?", help="run this file in place of a prompt")
    arguments = parser.parse_args()
    with host_lock():
        image = ensure_image()
        choose_accelerator(image)
        if arguments.action == "shell":
            say("booting")
            lab = Lab(image)
            try:
                explore(lab, arguments.script)
            finally:
                lab.close()


def explore(lab, script):
    def sh(command, timeout=60):
        result = lab.run(command, check=False, timeout=timeout)
        print(result.stdout + result.stderr, end="", flush=True)

    names = {"lab": lab, "sh": sh}
    if script:
        runpy.run_path(script, names)
    else:
        import readline  # noqa: F401 (line editing)

        code.interact("`lab` is the guest; sh('COMMAND') runs a command in it.", local=names)


main()
