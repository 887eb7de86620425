"""When a connection is dropped to recover a lost reply."""

from itertools import chain, count, repeat

import pytest

from guestinit.linux.repoint import resend


def reconnections(readings, monkeypatch):
    """The number of the wait after which each one came."""
    waits, made = [], []
    monkeypatch.setattr(resend.time, "sleep", waits.append)
    resend.recover(lambda: [next(readings)], lambda: made.append(len(waits)))
    return made


@pytest.mark.parametrize(
    ("readings", "expected"),
    [
        pytest.param(repeat((9, 9)), [], id="nothing was cut off"),
        pytest.param(((n + 2, n) for n in count()), [], id="busy"),
        pytest.param(repeat((9, 8)), [1], id="idle since an earlier resend"),
        pytest.param(chain([(9, 7)] * 6, repeat((10, 7))), [1, 4], id="lost again, later"),
    ],
)
def test_it_reconnects_once_for_each_standstill(readings, expected, monkeypatch):
    assert reconnections(readings, monkeypatch) == expected
