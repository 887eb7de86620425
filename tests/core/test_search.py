"""The order in which an export's folders are listed, and what hangs on reaching them all."""

import pytest

from guestinit.model import ROOT_USER, Finding, Mount, Options, Question, Security, Verdict
from guestinit.nfs import sight
from guestinit.nfs.candidate import Knowledge
from guestinit.nfs.dialect import Listing
from guestinit.nfs.export import Export
from guestinit.nfs.search import Search
from tests.standins.disk import PATH, Disk

ALICE = (1000, 1000)


class Paged(Disk):
    """Two names to a page, and one user whoever asks, as with Kerberos."""

    def listing(self, directory, page, user=ROOT_USER):
        entries, start = [*super().listing(directory, page).entries.items()], page[0]
        more = bytes([start + 2]) if entries[start + 2 :] else b""
        return Listing(dict(entries[start:][:2]), more)


def test_given_folders_come_first_then_the_latest_and_then_later_pages():
    disk = Paged().make("old", "new", "third", "given", "old/a", "new/b", "given/c")
    search, pages = Search(Export(disk, PATH), ["given", ""]), []
    while not search.is_over:
        pages.append([*(page := search.next_page())])
        for entry in page.items():
            search.enter(*entry)
    assert pages == [["given/c"], ["old", "new"], ["new/b"], ["old/a"], ["third", "given"]]


@pytest.mark.parametrize("before", [0, 9])
@pytest.mark.parametrize(("owner", "verdict"), [(ROOT_USER, "same"), (ALICE, "unproven")])
def test_a_closed_folder_keeps_kerberos_from_another_instance(before, owner, verdict):
    disk = Paged().make(*map(str, range(before))).make("home", "home/file", owner=owner)
    disk.squashes = True
    mount = Mount("/mnt", PATH, "192.0.2.1", "0:50", options=Options(security=Security("krb5")))
    question = Question("192.0.2.2", 2049, "data", PATH, (4,), mount)
    found = sight.review(disk, question, Knowledge(disk.notes()), Finding(Verdict.SAME))
    assert found.verdict.value == verdict
