"""Mountpoints and exports."""

import posixpath
import re
import unicodedata
from typing import Optional

from guestinit.inputs import values
from guestinit.inputs.text import InputError, quote
from guestinit.model import nfs_source

# Metadata may mount nothing on or beneath these, on Linux or illumos,
_SYSTEM_TREES = (
    *("/bin/", "/sbin/", "/lib/", "/lib32/", "/lib64/", "/libx32/", "/usr/", "/etc/", "/boot/"),
    *("/dev/", "/proc/", "/sys/", "/run/", "/efi/", "/snap/", "/lost+found/", "/root/.ssh/"),
    *("/devices/", "/kernel/", "/platform/", "/system/", "/native/", "/.zonecontrol/"),
    *("/smartdc/", "/opt/local/", "/opt/tools/", "/opt/custom/", "/opt/guestinit/"),
    *("/var/run/", "/var/lock/", "/var/svc/", "/var/ld/", "/var/spool/cron/"),
    *("/var/lib/guestinit/", "/var/lib/nfs/", "/var/lib/systemd/", "/var/lib/cloud/"),
    *("/var/lib/dpkg/", "/var/lib/apt/", "/var/lib/rpm/", "/var/db/guestinit/"),
)
# except where common container images keep their content,
_CONTENT_TREES = ("/usr/share/nginx/html/", "/usr/local/apache2/htdocs/", "/usr/src/app/")
# nor on these themselves.
_SYSTEM_DIRECTORIES = {
    *("/", "/opt", "/root", "/tmp", "/var", "/var/adm", "/var/cache", "/var/db", "/var/lib"),
    *("/var/log", "/var/spool", "/var/tmp"),
}
_LONGEST_PATH = 1023  # illumos's, and the MOUNT protocol's
_LONGEST_PART = 255


def nfsvolume(value: object, trusted: bool) -> tuple[str, str]:
    """The host and the export."""
    text = values.string(value)
    if text.lower().startswith("nfs://"):
        raise InputError(f"{quote(text)} is a URL; write HOST:/PATH")
    match = re.fullmatch(r"([^/]+): *(/.*)", text, re.DOTALL)
    if not match:
        raise InputError(f"{quote(text)} is not of the form HOST:/PATH")
    server = match[1].strip()
    if ":" in server and not (server.startswith("[") and server.endswith("]")):
        raise InputError(
            f"{quote(text)} is ambiguous: an IPv6 address goes in brackets, "
            'and a port in options, as "port=N"'
        )
    export = _normal(match[2])
    # To illumos a comma begins another server, and a space another field of vfstab.
    if not trusted and ("," in export or " " in export):
        raise InputError(f"{quote(text)} has a comma or a space in its path")
    _refuse_dots(match[2])
    if trusted and (scoped := re.fullmatch(r"\[(.*)(%[\w.-]+)\]", server)):
        return values.address(scoped[1]) + scoped[2], export
    return values.host(server), export


def place(filesystem_path: object) -> Optional[tuple[str, str]]:
    """The address and export in VOLAPI's or CloudAPI's field, or None if it has none yet."""
    try:
        # Triton joins the two with a colon, and would put no brackets round an IPv6 address.
        host, _, export = values.string(filesystem_path).partition(":/")
        source = nfs_source(values.address(host), "/" + export)
        return nfsvolume(source, trusted=False) if export else None
    except InputError:
        return None


def mountpoint(value: object, trusted: bool = False) -> str:
    path = _normal(text := values.string(value))
    if is_system(path) and not trusted:
        is_top = path in _SYSTEM_DIRECTORIES or f"{path}/" in _SYSTEM_TREES
        raise InputError(f"{path} is {'' if is_top else 'inside '}a system directory")
    _refuse_dots(text)
    return path


def is_system(path: str) -> bool:
    tree = f"{path}/"
    is_inside = tree.startswith(_SYSTEM_TREES) and not tree.startswith(_CONTENT_TREES)
    return is_inside or path in _SYSTEM_DIRECTORIES


def _refuse_dots(text: str) -> None:
    # Past a symlink, ".." does not lead where it seems to.
    if ".." in text.split("/"):
        raise InputError(f'{quote(text)} has ".." in it; write the path out')


def _normal(text: str) -> str:
    if not text.startswith("/"):
        raise InputError(f"{quote(text)} is not an absolute path")
    raw = text.encode(errors="replace")
    if len(raw) > _LONGEST_PATH or max(map(len, raw.split(b"/"))) > _LONGEST_PART:
        raise InputError(
            f"{quote(text)} is too long: the limit is {_LONGEST_PATH} bytes, "
            f"and {_LONGEST_PART} between slashes"
        )
    if not text.isprintable() and not all(map(_is_harmless, text)):
        raise InputError(f"{quote(text)} holds a control character")
    if "\ufffd" in text:
        raise InputError(f"{quote(text)} was damaged by a wrong encoding; save it as UTF-8")
    return posixpath.normpath("/" + text.lstrip("/"))


def _is_harmless(character: str) -> bool:
    # Some scripts are spelt with wide spaces and with joiners.
    return (
        character.isprintable()
        or character in "\u200c\u200d"
        or unicodedata.category(character) == "Zs"
    )
