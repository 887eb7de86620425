import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from guestinit.runtime import batches


@pytest.fixture
def together(monkeypatch):
    """Gives each item to a worker. The batch lingers until all have joined it."""

    def run(work, items):
        shared = batches.Batches(work)

        def linger(_):
            while len(shared._open[0]) < len(items):
                threading.Event().wait(0.001)

        monkeypatch.setattr(batches.time, "sleep", linger)
        with ThreadPoolExecutor(len(items)) as pool:
            return [job.exception() for job in [pool.submit(shared.do, item) for item in items]]

    return run


def test_those_who_come_together_share_one_run(together):
    runs = []
    assert together(runs.append, range(5)) == [None] * 5
    assert list(map(sorted, runs)) == [[0, 1, 2, 3, 4]]


def test_a_failure_stays_with_the_item_that_caused_it(together):
    done, fault = [], OSError("no")

    def work(items):
        if "bad" in items:
            raise fault
        done.extend(items)

    assert together(work, ["one", "bad", "two"]) == [None, fault, None]
    assert sorted(done) == ["one", "two"]


def test_a_latecomer_does_not_wait_for_a_batch_that_hangs():
    begun, released = threading.Event(), threading.Event()

    def work(items):
        if items == ["hanging"]:
            begun.set()
            assert released.wait(60)

    shared = batches.Batches(work)
    with ThreadPoolExecutor() as pool:
        hanging = pool.submit(shared.do, "hanging")
        assert begun.wait(60)
        shared.do("late")
        assert not hanging.done()
        released.set()
        hanging.result()
