import gc
import os
import sys

from guestinit import relay


def main() -> None:
    # A writer may be waiting for the relay, and the commands are slow to import.
    if sys.argv[1:] == ["relay"] and os.geteuid() == 0:
        relay.become()
    gc.disable()  # until the command is loaded: imports make no garbage
    from guestinit import cli

    try:
        cli.main()
    finally:
        gc.freeze()  # or Python would search all of it on its way out


if __name__ == "__main__":
    main()
