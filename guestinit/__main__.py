import os
import sys

from guestinit import relay


def main() -> None:
    # A writer may be waiting for the relay, and the commands are slow to import.
    if sys.argv[1:] == ["relay"] and os.geteuid() == 0:
        relay.become()
    from guestinit import cli

    cli.main()


if __name__ == "__main__":
    main()
