"""Telling the same volume from one that only looks like it."""

import pytest

from guestinit.identity import Attributes, judge
from guestinit.model import Identity, Verdict, Witness

FSID, THEN = (7, 0), 1000
ROOT, NOTED, OPEN = Witness(b"root", 2), Witness(b"noted", 12), Witness(b"open", 13, writing=True)
IDLE = Identity(3, FSID, ROOT, THEN)
BUSY, REMEMBERED = IDLE._replace(witnesses=(OPEN,)), IDLE._replace(witnesses=(NOTED,))


def server(*files, fsid=FSID, changed=THEN):
    return {file.handle: Attributes(fsid, file.fileid, changed) for file in files}.get


@pytest.mark.parametrize(
    ("kernel", "remembered", "recognise", "verdict"),
    [
        pytest.param(BUSY, None, server(ROOT, OPEN, changed=2000), "same", id="an open file"),
        pytest.param(
            IDLE, REMEMBERED, server(ROOT, NOTED, changed=2000), "same", id="a noted file"
        ),
        pytest.param(None, REMEMBERED, server(ROOT, NOTED), "same", id="a zone"),
        pytest.param(IDLE, None, server(ROOT), "same", id="an untouched root"),
        pytest.param(
            IDLE._replace(changed=2000),
            REMEMBERED,
            server(ROOT, changed=2000),
            "same",
            id="we emptied it",
        ),
        pytest.param(BUSY._replace(root=None), None, server(OPEN), "same", id="root out of reach"),
        pytest.param(IDLE, None, server(ROOT, changed=2000), "unproven", id="only the root"),
        pytest.param(None, None, server(ROOT), "unproven", id="nothing known"),
        pytest.param(
            IDLE,
            REMEMBERED._replace(fsid=(8, 0)),
            server(ROOT, NOTED, changed=2000),
            "unproven",
            id="notes of another volume",
        ),
        pytest.param(IDLE, None, server(), "different", id="no root"),
        pytest.param(BUSY, None, server(ROOT, OPEN, fsid=(8, 0)), "different", id="another fsid"),
        pytest.param(BUSY, None, server(ROOT), "different", id="a twin"),
        pytest.param(
            IDLE, REMEMBERED, server(ROOT), "different", id="a twin made in the same second"
        ),
        pytest.param(BUSY, REMEMBERED, server(ROOT, NOTED), "different", id="a copy that lags"),
        pytest.param(
            BUSY, None, server(ROOT, OPEN._replace(fileid=99)), "different", id="another file"
        ),
    ],
)
def test_verdicts(kernel, remembered, recognise, verdict):
    assert judge(kernel, remembered, recognise).verdict is Verdict(verdict)


def test_a_file_that_somebody_deleted_does_not_make_the_whole_mount_stale():
    assert judge(BUSY, REMEMBERED, server(ROOT, NOTED), moving=False).verdict is Verdict.SAME
