"""Text that is safe to show."""

import os
from typing import Optional, TextIO


def is_terminal(stream: Optional[TextIO]) -> bool:
    return bool(stream and stream.isatty()) and os.environ.get("TERM") != "dumb"


def printable(text: str) -> str:
    """The text on one line, with whatever could steer a terminal spelt out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
