"""A volume's name in Triton's CNS, worked out from its export path."""

import re
from collections.abc import Mapping
from typing import Optional

from guestinit.config import DnsSettings

DOMAIN_KEY = "sdc:dns_domain"
OWNER_UUID_KEY = "sdc:owner_uuid"

_STORAGE_VM = re.compile(r"/zones/([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})/data(/.*)?")
_DOMAIN = re.compile(r"inst(\.[a-z0-9_-]{1,63}){2,}")
_LONGEST_DOMAIN = 253 - 37  # a name's limit, less the UUID and its dot


def needed_key(settings: DnsSettings) -> str:
    return OWNER_UUID_KEY if settings.cns_zone else DOMAIN_KEY


def storage_vm(export: str) -> Optional[str]:
    """Only a version 2 storage server has its UUID in the path."""
    match = _STORAGE_VM.fullmatch(export.lower())
    return match[1] if match else None


def domain(settings: DnsSettings, values: Mapping[str, str]) -> Optional[str]:
    """`inst.<owner>.<zone>`, under which CNS lists the account's instances, if it is known."""
    said = values.get(needed_key(settings), "").strip()
    zone = settings.cns_zone
    if zone:
        said = zone if zone.startswith("inst.") else f"inst.{said}.{zone}"
    said = said.lower().rstrip(".")
    return said if len(said) <= _LONGEST_DOMAIN and _DOMAIN.fullmatch(said) else None
