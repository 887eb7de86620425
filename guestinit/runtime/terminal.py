"""Text that is safe to show."""


def printable(text: str) -> str:
    """The text on one line, with whatever could steer a terminal spelt out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
