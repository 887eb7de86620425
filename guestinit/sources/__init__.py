"""What is wanted, and where each volume may be: metadata, DNS and CloudAPI, within a budget."""

from guestinit.sources.gather import Caller, MetadataReport, Sources

__all__ = ["Caller", "MetadataReport", "Sources"]
