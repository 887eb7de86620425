"""Whether our probes see as much of a volume as its mount does.

With AUTH_SYS they can ask as any user. With Kerberos they have only the machine's principal, which
most servers take for nobody.
"""

import posixpath
from contextlib import suppress
from typing import Optional

from guestinit.model import Finding, Identity, Question, Verdict
from guestinit.nfs.candidate import Knowledge
from guestinit.nfs.dialect import DeniedError, Dialect, GoneError
from guestinit.nfs.export import Export
from guestinit.nfs.rpc import WrongSecurityError
from guestinit.nfs.search import Search

_MOST_PAGES = 128


def review(dialect: Dialect, question: Question, known: Knowledge, finding: Finding) -> Finding:
    """Lets a finding about a mount stand only if it rests on what the mount itself would meet."""
    mount = question.mount
    assert mount
    is_routine = question.is_current and not mount.security.needs_handshake
    if is_routine or not finding.verdict.is_acceptable:
        return finding
    identity = known.notes or known.evidence()
    export = Export(dialect, mount.export, identity.root if identity else None)
    if identity and identity.root:
        dialect.require_flavour(identity.root.handle)
    is_excused = question.is_current or mount.mode == "ro"
    is_excused |= bool(known.rescue and known.rescue.is_same_disk)
    if mount.security.is_kerberos and finding.answer == "same-data" and not is_excused:
        return _objection(export, known.evidence()) or finding
    return finding


def _objection(export: Export, kernel: Optional[Identity]) -> Optional[Finding]:
    """To another instance. A change in a folder that is closed to us has left no receipt."""
    written = (export.within(f.path) for f in (kernel.witnesses if kernel else ()) if f.writing)
    in_use = {"", *(posixpath.dirname(path) for path in written if path)}
    search = Search(export, sorted(in_use))
    for _ in range(len(in_use) + _MOST_PAGES):
        if search.is_over:
            break
        try:
            with suppress(GoneError):
                for path, entry in search.next_page().items():
                    search.enter(path, entry)
        except (DeniedError, WrongSecurityError):
            where = ascii(search.folder) if search.folder else "the volume's top folder"
            doubt = f"this guest's Kerberos principal may not read {where}"
            return Finding(Verdict.UNPROVEN, doubt, needs_word=True)
    return None
