"""How long a planned move waits for the server, on a clock of the test's."""

from types import SimpleNamespace

import pytest

from guestinit.linux import hold
from guestinit.linux.hold import Traffic


def waited(monkeypatch, before, first, replies):
    """`replies` are the times at which the server answers. Each makes a writer call again."""
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(hold, "time", clock)

    def read():
        answered = sum(time <= clock.now for time in replies)
        return first._replace(sent=first.sent + answered, received=first.received + answered)

    hold.await_replies(before, 0.3, read)
    return clock.now


@pytest.mark.parametrize(
    ("first", "replies", "least", "most"),
    [
        pytest.param(Traffic(104, 104, 0), [], 0, 0, id="idle"),
        pytest.param(Traffic(404, 400, 4), [0.01, 0.02], 0.02, 0.15, id="quick, two calls held"),
        pytest.param(Traffic(404, 400, None), [0.01, 0.02], 0.02, 0.15, id="an old kernel"),
        pytest.param(Traffic(104, 100, 4), [0.1, 0.2, 0.3, 2.5], 2.5, 2.52, id="one slow call"),
        pytest.param(Traffic(107, 103, 4), [0.1, 0.4, 0.7, 1], 1, 1.02, id="a slow server"),
        pytest.param(Traffic(104, 100, 4), [], 4, 4.02, id="a server that is stuck"),
    ],
)
def test_it_waits_for_the_replies_and_no_longer(monkeypatch, first, replies, least, most):
    assert least <= waited(monkeypatch, Traffic(104, 100, 4), first, replies) <= most
