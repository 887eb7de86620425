"""Keeps dnspython from loading what it needs only for signed and encrypted DNS.

It imports OpenSSL, and any HTTP client that is installed, and Debian recommends two. They would
double the daemon's memory. It does without whichever it cannot find.
"""

import sys
import traceback

# hashlib does without OpenSSL too. Where Python has no other digests, `random` has loaded it first.
_EXTRAS = {"ssl", "_hashlib", "requests", "httpx", "aioquic"}


class _Finder:
    """Finds nothing itself, and ends the search if dnspython began it."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name in _EXTRAS and _dnspython_asks():
            raise ModuleNotFoundError(name=name)

    def find_distributions(self, context: object = None) -> tuple[()]:
        """From 2.6 on it asks what is installed, and then imports that unguarded."""
        if _dnspython_asks():
            from importlib.metadata import PackageNotFoundError

            raise PackageNotFoundError
        return ()


def hide() -> None:
    """For our own process. A program that imports guestinit may want them."""
    sys.meta_path.insert(0, _Finder())


def _dnspython_asks() -> bool:
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("dns.") for name in callers)
