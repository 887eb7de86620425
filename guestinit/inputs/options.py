"""The mount options that a volume may ask for."""

import re

from guestinit.inputs import values
from guestinit.inputs.text import InputError, quote, trim

# The flags of one group contradict each other.
_GROUPS = (
    ("ro", "rw"),
    ("hard", "soft", "softerr"),
    ("sync", "async"),
    ("atime", "noatime"),
    ("relatime", "norelatime", "strictatime"),
    *((flag, f"no{flag}") for flag in ("ac", "acl", "cto", "dev", "diratime", "exec", "fsc")),
    *((flag, f"no{flag}") for flag in ("intr", "lazytime", "lock", "rdirplus", "resvport")),
    *((flag, f"no{flag}") for flag in ("sharecache", "softreval", "suid")),
    ("dirsync",),
    ("nosymfollow",),
)
_FLAGS = {flag: group[0] for group in _GROUPS for flag in group}
_CHOICES = {
    "vers": ("3", "4", "4.0", "4.1", "4.2"),
    "minorversion": ("0", "1", "2"),
    "proto": ("tcp", "tcp6"),
    "mountproto": ("tcp", "tcp6", "udp", "udp6"),
    "mountvers": ("3",),
    "sec": ("sys", "none", "krb5", "krb5i", "krb5p"),
    "lookupcache": ("all", "none", "pos", "positive"),
    "local_lock": ("all", "flock", "posix", "none"),
    "write": ("lazy", "eager", "wait"),
}
_RANGES = {
    "nconnect": (1, 16),
    "port": (0, 65535),
    "mountport": (0, 65535),
    "rsize": (1024, 1 << 24),
    "wsize": (1024, 1 << 24),
    "timeo": (1, 6000),
    "retrans": (0, 1000),
    "namlen": (0, 255),
    **dict.fromkeys(("actimeo", "acregmin", "acregmax", "acdirmin", "acdirmax"), (0, 1 << 22)),
}
_SPELLINGS = {"nfsvers": "vers", "llock": "nolock", "nosetuid": "nosuid", "nodevices": "nodev"}
_WHOLE_SPELLINGS = {"tcp": "proto=tcp", "v3": "vers=3", "v4": "vers=4", "vers=3.0": "vers=3"}
# These come along from fstab, and ask for what guestinit does anyway.
_NEEDLESS = {"", "defaults", "_netdev", "nofail", "auto", "fg", "nouser"}
_LOCAL_ONLY = {"suid", "dev"}
_REFUSED = {
    **dict.fromkeys(("addr", "mountaddr", "mounthost", "clientaddr"), "guestinit sets addresses"),
    **dict.fromkeys(("bg", "retry"), "guestinit does the retrying"),
    **dict.fromkeys(("remount", "bind", "rbind", "move"), "it does not make a new mount"),
    **dict.fromkeys(("udp", "rdma"), "only a TCP mount can be followed"),
}


def parse(value: object, trusted: bool) -> tuple[str, ...]:
    """Options in their Linux spelling, from a comma-separated string or a list of such."""
    parts = value if isinstance(value, list) else [value]
    chosen: dict[str, str] = {}
    for part in parts:
        for word in (part if isinstance(part, str) else values.string(part)).split(","):
            if trim(word).lower() not in _NEEDLESS:
                group, option = _option(word, trusted)
                if chosen.setdefault(group, option) != option:
                    raise InputError(f"{chosen[group]} and {option} contradict each other")
    if "minorversion" in chosen:
        version = "vers=4." + chosen.pop("minorversion")[-1]
        if chosen.get("vers", version) not in ("vers=4", version):
            raise InputError(f"{chosen['vers']} and minorversion contradict each other")
        chosen["vers"] = version
    return tuple(chosen.values())


def _option(word: str, trusted: bool) -> tuple[str, str]:
    """What the option decides, and its spelling."""
    name, equals, value = map(trim, word.lower().partition("="))
    option = _SPELLINGS.get(name, name) + equals + value
    option = _WHOLE_SPELLINGS.get(option, option)
    name, equals, value = option.partition("=")
    if name in _REFUSED:
        raise InputError(f"may not hold {name}: {_REFUSED[name]}")
    if name in _LOCAL_ONLY and not trusted:
        raise InputError(f"may hold {name} only in local configuration")
    if name in _FLAGS:
        if equals:
            raise InputError(f"{quote(option)}: {name} takes no value")
        return _FLAGS[name], name
    if name in _CHOICES:
        if value not in _CHOICES[name]:
            raise InputError(f"{quote(option)}: {name} is one of {', '.join(_CHOICES[name])}")
        return name, option
    if name in _RANGES:
        least, most = _RANGES[name]
        if not re.fullmatch("[0-9]{1,9}", value) or not least <= int(value) <= most:
            raise InputError(f"{quote(option)}: {name} is a number from {least} to {most}")
        return name, f"{name}={int(value)}"
    hint = values.suggestion(name, [*_FLAGS, *_CHOICES, *_RANGES])
    raise InputError(f"{quote(trim(word))} is not a known mount option{hint}")
