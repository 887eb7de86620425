"""What a brand keeps beside its mounts, such as a redirect, is brought in line until it is."""

import pytest

from guestinit.errors import GuestinitError
from tests.agent.world import Kernel


@pytest.mark.parametrize("wakeups", [{}, {99: 1}], ids=["a zone", "Linux"])
def test_tidying_that_fails_is_tried_again_ever_less_often(guest, monkeypatch, wakeups):
    tries, faults = [], ["nft refused the change"]

    def tidy(*_):
        tries.append(guest.now)
        if faults:
            raise GuestinitError(*faults)

    monkeypatch.setattr(Kernel, "tidy", tidy)
    monkeypatch.setattr(Kernel, "wakeups", lambda _: wakeups)
    guest.serve("data", "192.0.2.1")
    guest.want("data", "192.0.2.1")
    guest.run(5)
    tries.clear()
    guest.run(60)
    assert tries
    guest.run(900)
    assert len(tries) < 12 and guest.agent.upkeep.errors

    faults.clear()
    guest.run(330)
    tries.clear()
    guest.run(900)
    assert (tries, guest.agent.upkeep.errors) == ([], {})
