"""A volume's name in Triton's CNS, worked out from its export path."""

import re
from collections.abc import Mapping
from typing import Optional

from guestinit.config import DnsSettings

DOMAIN_KEY = "sdc:dns_domain"
OWNER_UUID_KEY = "sdc:owner_uuid"

_DOMAIN = re.compile(r"inst(\.[a-z0-9_-]{1,63}){2,}")
_LONGEST_DOMAIN = 253 - 37  # a name's limit, less the UUID and its dot


def needed_key(settings: DnsSettings) -> str:
    return OWNER_UUID_KEY if settings.cns_zone else DOMAIN_KEY


def domain(settings: DnsSettings, values: Mapping[str, str]) -> Optional[str]:
    """`inst.<owner>.<zone>`, under which CNS lists the account's instances, if it is known."""
    said = values.get(needed_key(settings), "").strip()
    zone = settings.cns_zone
    if zone:
        said = zone if zone.startswith("inst.") else f"inst.{said}.{zone}"
    said = said.lower().rstrip(".")
    return said if len(said) <= _LONGEST_DOMAIN and _DOMAIN.fullmatch(said) else None
