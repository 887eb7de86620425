"""Decides whether a server holds the volume that we know.

Two volumes can share an export path, an fsid and even a root handle. What they cannot share,
short of being clones, are the handles of their files, which carry a generation number.
"""

from typing import Callable, NamedTuple, Optional

from guestinit.model import Finding, Identity, Verdict


class Attributes(NamedTuple):
    fsid: tuple[int, int]
    fileid: int
    changed: int  # ctime, in nanoseconds


def judge(
    kernel: Optional[Identity],
    remembered: Optional[Identity],
    recognise: Callable[[bytes], Optional[Attributes]],
    moving: bool = True,
) -> Finding:
    """Weighs a server's answers against what the kernel holds and what we noted earlier."""
    if kernel and remembered and not _describe_one_root(kernel, remembered):
        remembered = None
    known = [identity for identity in (kernel, remembered) if identity]
    root = None
    rooted = next((identity for identity in known if identity.root), None)
    if rooted and rooted.root:
        root = recognise(rooted.root.handle)
        if root is None:
            return Finding(Verdict.DIFFERENT, "it does not know the volume's root directory")
        if (root.fsid, root.fileid) != (rooted.fsid, rooted.root.fileid):
            return Finding(Verdict.DIFFERENT, "its fsid or root directory is another")

    recognised = writer_missing = False
    for witness in (witness for identity in known for witness in identity.witnesses):
        if recognised and not witness.writing:
            continue
        answer = recognise(witness.handle)
        if answer and answer.fileid != witness.fileid:
            return Finding(Verdict.DIFFERENT, "it takes one of our files for another")
        recognised |= answer is not None
        writer_missing |= answer is None and witness.writing

    # Where the mount already is, somebody may just have deleted the file. Elsewhere it may be a
    # copy that lags, and the file's unwritten data would be lost there.
    if writer_missing and (moving or not recognised):
        return Finding(Verdict.DIFFERENT, "it does not know a file that is open for writing")
    if recognised:
        return Finding(Verdict.SAME)
    if root and remembered and remembered.witnesses and root.changed <= (remembered.changed or 0):
        return Finding(Verdict.DIFFERENT, "it knows none of the volume's files")
    if root and any(root.changed == each.changed for each in known) and not known[0].witnesses:
        return Finding(Verdict.SAME)
    return Finding(Verdict.UNPROVEN, "no file of ours shows that it is the same volume")


def _describe_one_root(kernel: Identity, remembered: Identity) -> bool:
    same_file_system = (kernel.version, kernel.fsid) == (remembered.version, remembered.fsid)
    return same_file_system and kernel.root in (None, remembered.root)
