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
_WHOLE_SPELLINGS = {
    **{transport: f"proto={transport}" for transport in ("tcp", "udp", "rdma")},
    **{f"v{version}": f"vers={version}" for version in ("2", *_CHOICES["vers"])},
    "vers=3.0": "vers=3",
}
_KNOWN = (*_FLAGS, *_CHOICES, *_RANGES)
_READ_BY_US = ("vers", "minorversion", "port", "mountport")
# These come along from fstab, and ask for what guestinit does anyway.
_NEEDLESS = {"", "defaults", "_netdev", "nofail", "auto", "fg", "nouser"}
# These speak to mount(8) or to init, whose part guestinit takes over.
_FOR_INIT = re.compile(
    r"bg|noauto|retry=.*|x-(?!mount\.subdir).*|comment=.*|(no)?bootwait|_rnetdev"
    r"|no(users|owner|group)|(no)?xattr",
    re.IGNORECASE,
)
# To let users mount something is to distrust its files.
IMPLIED = {
    **dict.fromkeys(("user", "users"), ("nosuid", "nodev", "noexec")),
    **dict.fromkeys(("owner", "group"), ("nosuid", "nodev")),
}
_NOT_FROM_METADATA = {
    **dict.fromkeys(("addr", "mountaddr", "mounthost", "clientaddr"), "guestinit sets addresses"),
    **dict.fromkeys(("bg", "retry"), "guestinit does the retrying"),
    **dict.fromkeys(("suid", "dev"), "it is allowed only in local configuration"),
}
_REFUSED = {
    **dict.fromkeys(("remount", "bind", "rbind", "move"), "it does not make a new mount"),
    "x-mount.subdir": "put that folder in the export's path",
}
_WORD = re.compile(r'(?:"[^"]*"|[^,])+')  # an SELinux context may have commas within its quotes


def split(text: str) -> list[str]:
    return [trim(word) for word in _WORD.findall(text)]


def is_for_init(word: str) -> bool:
    return bool(_FOR_INIT.fullmatch(word))


def key(option: str) -> str:
    """What an option decides."""
    name = option.partition("=")[0]
    return _FLAGS.get(name, name)


def is_known(option: str) -> bool:
    return option.partition("=")[0] in _KNOWN


def describe_unknown(option: str) -> str:
    hint = values.suggestion(option.partition("=")[0].lower(), _KNOWN)
    return f"{quote(option)} is not a known mount option{hint}"


def parse(value: object, trusted: bool) -> tuple[str, ...]:
    """Options in their Linux spelling, from a comma-separated string or a list of such.

    Root's are read as fstab's are: any is passed on, and of two that disagree the later wins.
    """
    parts = value if isinstance(value, list) else [value]
    words = (
        w for part in parts for w in split(part if isinstance(part, str) else values.string(part))
    )
    chosen: dict[str, str] = {}
    for word in (word for word in words if word.lower() not in _NEEDLESS):
        for option in _as_in_fstab(word) if trusted else [_listed(word)]:
            if not trusted and chosen.get(key(option), option) != option:
                raise InputError(f"{chosen[key(option)]} and {option} contradict each other")
            chosen[key(option)] = option
    if "minorversion" in chosen:
        version = "vers=4." + chosen.pop("minorversion")[-1]
        if chosen.get("vers", version) not in ("vers=4", version):
            raise InputError(f"{chosen['vers']} and minorversion contradict each other")
        chosen["vers"] = version
    return tuple(chosen.values())


def _respelt(word: str) -> str:
    name, equals, value = map(trim, word.lower().partition("="))
    if name in _REFUSED:
        raise InputError(f"may not hold {name}: {_REFUSED[name]}")
    option = _SPELLINGS.get(name, name) + equals + value
    return _WHOLE_SPELLINGS.get(option, option)


def _as_in_fstab(word: str) -> tuple[str, ...]:
    option = _respelt(word)
    name = option.partition("=")[0]
    if not word.isprintable():
        raise InputError(f"{quote(word)} holds a control character")
    if name in IMPLIED or name == "addr" or is_for_init(word):  # mount.nfs ignores addr too
        return IMPLIED.get(name, ())
    if name not in _KNOWN:
        return (word,)
    try:
        return (_checked(option),)
    except InputError:
        if name in _READ_BY_US and option != "vers=2":
            raise
        return (option,)  # the kernel may know better


def _listed(word: str) -> str:
    option = _respelt(word)
    name = option.partition("=")[0]
    if name in _NOT_FROM_METADATA:
        raise InputError(f"may not hold {name}: {_NOT_FROM_METADATA[name]}")
    if name not in _KNOWN:
        raise InputError(describe_unknown(word))
    return _checked(option)


def _checked(option: str) -> str:
    name, equals, value = option.partition("=")
    if name in _FLAGS and equals:
        raise InputError(f"{quote(option)}: {name} takes no value")
    if name in _CHOICES and value not in _CHOICES[name]:
        raise InputError(f"{quote(option)}: {name} is one of {', '.join(_CHOICES[name])}")
    if name in _RANGES:
        least, most = _RANGES[name]
        if not re.fullmatch("[0-9]{1,9}", value) or not least <= int(value) <= most:
            raise InputError(f"{quote(option)}: {name} is a number from {least} to {most}")
        return f"{name}={int(value)}"
    return option
