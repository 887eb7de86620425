"""The settings, as frozen data. `inputs.settings` reads them from files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Optional

DEFAULT_PATH = Path("/etc/guestinit/config.toml")
# illumos has no /run, and one that we made would be on disk.
DEFAULT_RUN_DIR = Path("/var/run/guestinit" if os.uname().sysname == "SunOS" else "/run/guestinit")
EVERY_VOLUME = "*"


def is_paused(name: str, paused: frozenset[str]) -> bool:
    return not paused.isdisjoint((name, EVERY_VOLUME))


class Entry(NamedTuple):
    """One `[[volume]]` or `[[address]]` table as it was written, and where."""

    subject: str
    fields: Mapping[str, object]


class MetadataSettings(NamedTuple):
    transport: str = "auto"
    interval: float = 60
    burst: int = 20
    refill: float = 30


class DnsSettings(NamedTuple):
    nameservers: tuple[tuple[str, int], ...] = ()  # empty: the system's resolvers
    cns_zone: Optional[str] = None
    hosts_file: Path = Path("/etc/hosts")
    resolv_conf: Path = Path("/etc/resolv.conf")
    authoritative: bool = True  # whether to ask a name's own servers while its volume is silent


class CloudApiSettings(NamedTuple):
    url: str
    account: str
    key: Path
    user: Optional[str] = None  # a sub-user of the account
    ca_file: Optional[Path] = None
    burst: int = 8
    refill: float = 120


class FollowSettings(NamedTuple):
    enabled: bool = False
    exclude: tuple[str, ...] = ()  # patterns of mountpoints
    names: Mapping[str, str] = {}  # by the address that a mount was made with
    forward: Mapping[str, str] = {}  # the same, and new mounts of the address go there too


class Config(NamedTuple):
    path: Path = DEFAULT_PATH
    brand: str = "auto"
    state_dir: Path = Path("/var/lib/guestinit")
    run_dir: Path = DEFAULT_RUN_DIR
    strategy: str = "auto"
    metadata: MetadataSettings = MetadataSettings()
    dns: DnsSettings = DnsSettings()
    cloudapi: Optional[CloudApiSettings] = None
    metrics_file: Optional[Path] = None
    addresses_enabled: bool = False
    volumes: tuple[Entry, ...] = ()
    addresses: tuple[Entry, ...] = ()
    pins: Mapping[str, str] = {}  # volume name to address
    paused: frozenset[str] = frozenset()  # volume names, or EVERY_VOLUME
    # Set while the file of pins, pauses and attached addresses is damaged. They then come from
    # its last good copy, and with none every volume is paused.
    overrides_error: Optional[str] = None
    on_stale: Optional[str] = None  # for the volumes that do not say
    fence: bool = True
    follow: FollowSettings = FollowSettings()
