"""Holds a server to the times that the kernel remembers, for a mount that nobody was watching.

Each is one that the mount's own server gave. The kernel does not tell which of a file's were
committed, so only a person can say that an older one is due to a power cut. A version 4 write
under a delegation, or a change to a folder, brings no time back: the kernel then only knows that
its own is out of date.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Optional

from guestinit.model import Finding, Identity, Verdict, Witness
from guestinit.nfs.dialect import FOLDER, Attributes
from guestinit.nfs.export import Export
from guestinit.nfs.rpc import RefusedError
from guestinit.runtime.logs import span


def objection(
    export: Export, kernel: Identity, is_same_disk: bool, has_our_client: Callable[[], bool]
) -> Optional[Finding]:
    """To a server that has shown the volume's lineage, and a root that is no older."""
    files = kernel.witnesses
    # To ask such a server about a delegated file would cost the guest its locks.
    is_touchy = any(file.writing for file in files) and export.dialect.calls_back_for_times()
    shown = _shown(export, [file for file in files if not (is_touchy and file.writing)])
    for file, there in shown.items():
        if there.changed < file.changed and (there.kind == FOLDER or not is_same_disk):
            lag = span((file.changed - there.changed) / 1e9)
            detail = f"{_name(file)} is {lag} older there than this guest last saw it"
            return Finding(Verdict.BEHIND, detail)
    doubt = "" if is_same_disk else _doubt(export, kernel, shown)
    if doubt and not has_our_client():
        return Finding(Verdict.UNPROVEN, f"it could be an older copy: {doubt}")
    return None


def _doubt(export: Export, kernel: Identity, shown: dict[Witness, Attributes]) -> str:
    """On version 3 every change brings its time back."""
    for file in (file for file in kernel.witnesses if file.writing):
        if file not in shown:
            return f"{_name(file)} is open for writing, and its time there cannot be seen"
        if kernel.version == 4 and file.is_outdated is not False:
            return f"the kernel was not told when {_name(file)} was last written"
    folders = {file: there for file, there in shown.items() if there.kind == FOLDER}
    folders |= {kernel.root: export.top()} if kernel.root else {}
    for folder, there in folders.items():
        if kernel.version == 4 and folder.is_outdated and there.changed == folder.changed:
            return f"{_name(folder)} seems to have changed, and has not there"
    return ""


def _shown(export: Export, files: Sequence[Witness]) -> dict[Witness, Attributes]:
    """Without those that it lacks or hides."""
    handles = {file: file.handle for file in files if file.handle}
    for file in (file for file in files if not file.handle):
        if (path := export.within(file.path)) is not None:
            with suppress(RefusedError):
                *_, handles[file] = export.walk(path, file.owner)
    found = export.present({handle: file.owner for file, handle in handles.items()})
    pairs = ((file, found.get(handle)) for file, handle in handles.items())
    return {file: there for file, there in pairs if there and there.fileid == file.fileid}


def _name(file: Witness) -> str:
    return ascii(file.path) if file.path else "an open file"
