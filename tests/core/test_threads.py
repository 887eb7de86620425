import importlib.util
import threading

import pytest

from tests.lab.waiting import wait_until


@pytest.fixture
def threads():
    """A copy of the module, which has no threads left over from other tests."""
    spec = importlib.util.find_spec("guestinit.runtime.threads")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_no_job_waits_behind_those_that_are_stuck(threads):
    threads._IDLE_FOR = 1
    released = threading.Event()
    stuck = [threads.submit(released.wait) for _ in range(100)]
    assert threads.submit(lambda: "through").result(60) == "through"
    assert not any(job.done() for job in stuck)
    released.set()
    assert all(job.result(60) for job in stuck)


def test_a_thread_outlives_a_failure_and_ends_once_it_is_left_idle(threads):
    def fail():
        raise OSError(threading.current_thread())

    (first,) = threads.submit(fail).exception(60).args
    wait_until(lambda: threads._idle, "it to rest")

    threads._IDLE_FOR = 0.01
    assert threads.submit(threading.current_thread).result(60) is first
    first.join(60)
    assert not first.is_alive()
    assert threads.submit(threading.current_thread).result(60) is not first
