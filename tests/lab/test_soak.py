import pytest

from tests.lab.soak import Soak


def test_a_short_soak(lab):
    soak = Soak(lab, seed=2)
    soak.run(events=16)
    assert soak.records and len(soak.counts) == 14  # every kind of event


@pytest.mark.parametrize("leak", [{"KiB": 33000}, {"descriptors": 19}, {"pid": 8}])
def test_the_leak_check_can_fail(leak):
    """With one sample of the last process, there is nothing to compare."""
    soak = Soak(None, seed=0)
    first = {"pid": 7, "KiB": 28000, "descriptors": 15, "threads": 7, "children": 0}
    soak.samples = [first, first | leak]
    with pytest.raises((AssertionError, ValueError)):
        soak.check_flat()
