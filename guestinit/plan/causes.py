"""Short codes for why a volume is not simply mounted. They are promised: add, and never rename."""

from typing import Literal

from guestinit.model import Finding, Verdict, Why

# What is wrong with an address. `check` gives these too.
Fault = Literal[
    "no-route",
    "no-answer",
    "filtered-port",
    "closed-port",
    "refused-export",
    "missing-version",
    "another-volume",
    "older-copy",
    "fewer-rights",
    "unproven",
    "address-taken",
    "unprotected",
]
Cause = Literal[
    Fault,
    "no-address",
    "checking",
    "moving",
    "redirect-lost",
    "write-unanswered",
    "shared-connection",
    "cannot-move",
    "new-handles",
    "fenced",
    "relayed",
    "lock-held",
    "locks-stranded",
    "locks-lost",
    "in-use",
    "action-failed",
    "mountpoint-taken",
    "parent-unmounted",
    "hides-files",
    "entry-changed",
    "invalid-entry",
    "unlisted",
    "lists-unread",
    "not-mounted",
    "cannot-mount",
    "pinned",
    "paused",
]


def why(topic: str, **facts: object) -> Why:
    return Why(topic, facts)


def says(address: str, finding: Finding) -> Why:
    return why("says", address=address, detail=finding.detail)


def fault(finding: Finding) -> Fault:
    faults: dict[Verdict, Fault] = {
        Verdict.SILENT: "no-answer",
        Verdict.REFUSED: "missing-version" if finding.lacks_version else "refused-export",
        Verdict.DIFFERENT: "another-volume",
        Verdict.BEHIND: "older-copy",
        Verdict.RESTRICTED: "fewer-rights",
    }
    return faults.get(finding.verdict, "unproven") if finding.is_checked else "unproven"
