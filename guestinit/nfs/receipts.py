"""Notes what a mount has changed lately, so that an older copy of its volume can be told.

A copy is of one moment, so any one change after that moment gives it away. It is enough to know
the latest few, and the folders on the way to them: a copy that lacks a file has an older folder.
"""

import heapq
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from guestinit.model import ROOT_USER, Receipt, User, Witness, ancestors
from guestinit.nfs.dialect import FILE, FOLDER, WRITING_RIGHTS, Attributes, NotReadyError
from guestinit.nfs.export import Export
from guestinit.nfs.rpc import RefusedError
from guestinit.nfs.search import Search

Leads = Mapping[str, User]  # paths beneath the root, with somebody who may reach each

_LATEST, _MOST_WRITERS = 6, 32
_LONGEST_WALK = 2  # seconds
_JUST_NOW = 2 * 10**9  # nanoseconds


class Effort(NamedTuple):
    """Where to look for a change, besides the files that we have receipts for."""

    pages: int = 0  # of folders' listings
    in_open_files: bool = False
    is_afresh: bool = False  # the rights are asked for again
    commits: bool = False  # which recalls any delegation of the file


NEARBY, OPEN, FAR = Effort(pages=4), Effort(in_open_files=True), Effort(pages=128)


def renew(
    export: Export, before: Sequence[Receipt], effort: Effort, open_files: Iterable[Witness] = ()
) -> tuple[Receipt, ...]:
    """The receipts as they are now. A file's new ctime is not stable until it is committed."""
    leads = {**_search(export, before, effort.pages), **_being_written(export, open_files)}
    before = [each._replace(rights=()) for each in before] if effort.is_afresh else before
    known = {each.path: each for each in before}
    places = {path: (each.handle, each.owner) for path, each in known.items()}
    places |= {"": (export.root(), ROOT_USER), **dict(_resolve(export, leads))}
    found = export.present(dict(places.values()))
    shown = {
        path: found[handle]
        for path, (handle, _) in places.items()
        if handle in found and found[handle].kind in (FILE, FOLDER)
    }

    receipts: list[Receipt] = []
    for path in _worth_keeping(known, shown):
        with suppress(RefusedError):
            handle, others = places[path][0], [*before, *receipts]
            receipts.append(_receipt(export, path, handle, shown[path], others))
    # A server that is stopping refuses every handle, which must not pass for files that have gone.
    export.attributes(export.root(), ROOT_USER)
    return tuple(receipts)


def _worth_keeping(known: Mapping[str, Receipt], shown: Mapping[str, Attributes]) -> list[str]:
    """The latest changes first. Not by their times alone, since a clock may have been set back."""
    unchanged = [p for p in known if p in shown and known[p].changed == shown[p].changed]
    changed = sorted((p for p in shown if p not in unchanged), key=lambda p: -shown[p].changed)
    order = [*changed, *unchanged]
    latest = [*order[:_LATEST], max(known, key=lambda path: known[path].stable, default="")]
    kept = {"", *latest, *(folder for path in latest for folder in ancestors(path))}
    return [path for path in order if path in kept]


def commit(export: Export, receipts: Sequence[Receipt]) -> tuple[tuple[Receipt, ...], bytes]:
    """Has the server keep the latest change to a file. Also gives its write verifier, if it can."""
    files = (each for each in receipts if not each.is_folder)
    for latest in sorted(files, key=lambda each: each.stable == each.changed)[:2]:
        with suppress(RefusedError):
            verifier = export.write_verifier(latest.handle, latest.owner)
            return settled(receipts, {latest.handle: latest.changed}), verifier
    return tuple(receipts), b""


def settled(receipts: Sequence[Receipt], stable: Mapping[bytes, int]) -> tuple[Receipt, ...]:
    """With these times, by handle, known to be stable."""
    return tuple(
        r._replace(stable=min(stable.get(r.handle, r.stable), r.changed)) for r in receipts
    )


def has_news(before: Sequence[Receipt], after: Sequence[Receipt]) -> bool:
    """Whether they show a change that was made in between."""
    known = dict(times(before))
    latest = max(known.values(), default=0)
    return bool(before) and any(
        each.changed != known[each.handle] if each.handle in known else each.changed > latest
        for each in after
    )


def _being_written(export: Export, files: Iterable[Witness]) -> Leads:
    writers = sorted((file for file in files if file.writing), key=lambda file: -file.changed)
    paths = ((export.within(file.path), file.owner) for file in writers[:_MOST_WRITERS])
    return {path: owner for path, owner in paths if path}


def _search(export: Export, known: Sequence[Receipt], most_pages: int) -> Leads:
    """The latest changes in the first few folders: those that we know, then those that changed
    last. It ends at a change that is new to us and was made just now."""
    search = Search(export, [each.path for each in known if each.is_folder])
    found, deadline = dict[str, int](), time.monotonic() + _LONGEST_WALK
    since = max([time.time_ns() - _JUST_NOW, *(each.changed for each in known)])
    for _ in range(most_pages):
        if search.is_over or max(found.values(), default=0) > since or time.monotonic() > deadline:
            break
        with suppress(RefusedError, NotReadyError):
            for path, entry in search.next_page().items():
                found[path] = entry.changed
                search.enter(path, entry)
    return dict.fromkeys(heapq.nlargest(2, found, key=found.__getitem__), ROOT_USER)


def lost_right(export: Export, receipts: Sequence[Receipt], mode: str) -> str:
    """What this server denies that the receipts' own allowed, or "". Exports differ by the client's
    address, and a file whose mode or owner has changed since says nothing of that."""
    for each in {(each.terms, each.is_folder): each for each in receipts}.values():
        with suppress(RefusedError):
            for user, had in dict(zip((ROOT_USER, each.owner), each.rights)).items():
                lost = had & ~export.dialect.rights(each.handle, user)
                lost &= ~WRITING_RIGHTS if mode == "ro" else lost
                if lost and _is_on_same_terms(export, each):
                    who = "root" if user == ROOT_USER else f"user {user[0]}"
                    what = "change" if lost & WRITING_RIGHTS else "read"
                    where = ascii(each.path) if each.path else "the volume's top folder"
                    return f"it would not let {who} {what} {where}, as the present address does"
    return ""


def _is_on_same_terms(export: Export, receipt: Receipt) -> bool:
    """The owner is asked for apart, since the versions spell it differently."""
    mode = export.attributes(receipt.handle, receipt.owner).terms[:4]
    is_owned_alike = export.dialect.owner(receipt.handle) == receipt.owner
    return mode == receipt.terms[:4] and is_owned_alike


def times(receipts: Iterable[Receipt]) -> set[tuple[bytes, int]]:
    return {(each.handle, each.changed) for each in receipts}


def differing(export: Export, receipts: Sequence[Receipt]) -> set[tuple[bytes, int]]:
    """The `times` that this server does not have."""
    found = export.present({each.handle: each.owner for each in receipts})
    return times(receipts) - {(handle, each.changed) for handle, each in found.items()}


def _resolve(export: Export, leads: Leads) -> Iterator[tuple[str, tuple[bytes, User]]]:
    """Each path and the folders on the way to it, as far as they are there."""
    for path, owner in leads.items():
        way = ["", *reversed([*ancestors(path)]), path]
        with suppress(RefusedError):
            for step, handle in zip(way, export.walk(path, owner)):
                yield step, (handle, owner)


def _receipt(
    export: Export, path: str, handle: bytes, shown: Attributes, others: Sequence[Receipt]
) -> Receipt:
    is_folder = shown.kind == FOLDER
    earlier = next((each for each in others if each.handle == handle), None)
    # A folder's change is stable once it has been answered.
    stable = shown.changed if is_folder else min(earlier.stable if earlier else 0, shown.changed)
    times = shown.changed, stable, max(earlier.latest if earlier else 0, shown.changed)
    alike = (each for each in others if (each.terms, each.is_folder) == (shown.terms, is_folder))
    sample = next(((each.owner, each.rights) for each in alike if each.rights), None)
    owner, rights = sample or _rights(export, handle)
    return Receipt(path, handle, shown.fileid, is_folder, owner, shown.terms, rights, *times)


def _rights(export: Export, handle: bytes) -> tuple[User, tuple[int, ...]]:
    owner, rights = ROOT_USER, []
    with suppress(RefusedError):
        owner = export.dialect.owner(handle)
    for user in (ROOT_USER, owner):
        rights.append(0)
        with suppress(RefusedError):
            rights[-1] = export.dialect.rights(handle, user)
    return owner, tuple(rights)
