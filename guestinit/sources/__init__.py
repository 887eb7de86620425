"""What is wanted, and where each volume may be: metadata, DNS and CloudAPI, within a budget."""

from guestinit.sources.gather import Caller, Sources
from guestinit.sources.report import MetadataReport

__all__ = ["Caller", "MetadataReport", "Sources"]
