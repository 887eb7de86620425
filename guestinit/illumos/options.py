"""Turns a volume's options, which are in Linux's spelling, into those of mount_nfs(8)."""

from guestinit.errors import GuestinitError
from guestinit.inputs.options import is_known
from guestinit.model import Offer, Volume

_SAME = {
    *("hard", "soft", "intr", "nointr", "noac", "nocto", "suid", "nosuid", "exec", "noexec"),
    *("port", "sec", "rsize", "wsize", "timeo", "retrans"),
    *("actimeo", "acregmin", "acregmax", "acdirmin", "acdirmax"),
}
_RENAMED = {
    "nolock": "llock",
    "local_lock=all": "llock",
    "nodev": "nodevices",
    "softerr": "soft",
}
# Leaving one of these out would quietly weaken what an application relies on. Every other option
# that illumos lacks is its default anyway or only tunes Linux's client, so one list of volumes can
# serve every kind of guest.
_UNMATCHED = {
    *("sync", "nosymfollow", "write=eager", "write=wait", "local_lock=posix"),
    *("lookupcache=none", "lookupcache=pos", "lookupcache=positive"),
    *("xprtsec=tls", "xprtsec=mtls"),  # of which mount_nfs would only warn
}


def translate(volume: Volume, address: str, offer: Offer) -> str:
    """The argument of `-o`."""
    # illumos takes no minor version. Without retry=0 it tries a silent server 10,000 times.
    options = [f"vers={offer.version}", "retry=0", volume.mode]
    for option in volume.options:
        if option in _UNMATCHED:
            raise GuestinitError(
                f"a zone's NFS client has nothing like the option {option}: "
                f"take it out of the options of {volume.name}"
            )
        if option in _RENAMED:
            options.append(_RENAMED[option])
        elif option.startswith("proto="):  # a name from netconfig, which includes the family
            options.append(option.rstrip("6") + ("6" if ":" in address else ""))
        elif option.partition("=")[0] in _SAME or not is_known(option):
            options.append(option)
    if volume.option("sec") is None:
        options.append("sec=sys")
    if not offer.locks and volume.option("lock") is None:
        options.append("llock")
    return ",".join(dict.fromkeys(options))
