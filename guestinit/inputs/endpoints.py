"""Settings that say where a service is."""

import re
from urllib.parse import urlsplit

from guestinit.inputs import values
from guestinit.inputs.text import InputError, quote

_DNS_PORT = 53


def transport(value: object) -> str:
    kind, colon, path = (part.strip() for part in values.string(value).partition(":"))
    kind = kind.lower()
    if kind in ("auto", "none") and not colon:
        return kind
    if kind in ("unix", "serial") and path.startswith("/") and path.isprintable():
        return f"{kind}:{path}"
    raise InputError(f"{quote(value)} is not auto, none, unix:/PATH or serial:/PATH")


def nameservers(value: object) -> tuple[tuple[str, int], ...]:
    items = value if isinstance(value, list) else [value]
    words = (word for item in items for word in values.string(item).replace(",", " ").split())
    return tuple(map(_nameserver, words))


def url(value: object) -> str:
    text = values.string(value).rstrip("/")
    try:
        parts = urlsplit(text)
        usable = parts.scheme in ("https", "http") and parts.hostname and parts.port != 0
        (parts.hostname or "").encode("idna")
    except ValueError:
        usable = False
    if not usable or not re.fullmatch(r"[!-~]+", text) or set(text) & set("@?#"):
        raise InputError("is not of the form https://HOST[:PORT] or http://HOST[:PORT]")
    return f"{parts.scheme}://{parts.netloc.lower()}{parts.path}"


def _nameserver(word: str) -> tuple[str, int]:
    match = re.fullmatch(r"(\[.*\]|[^:]*):([0-9]{1,9})", word)
    server, port = (match[1], int(match[2])) if match else (word, _DNS_PORT)
    if not 0 < port < 65536:
        raise InputError(f"{quote(word)} has a port outside 1 to 65535")
    return values.address(server), port
