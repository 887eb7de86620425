import threading

from guestinit.runtime.jobs import Jobs, submit


def test_no_job_waits_behind_those_that_are_stuck():
    released = threading.Event()
    stuck = [submit(released.wait) for _ in range(100)]
    assert submit(lambda: "through").result(60) == "through"
    assert not any(job.done() for job in stuck)
    released.set()
    assert all(job.result(60) for job in stuck)


def test_a_job_runs_once_at_a_time_and_is_finished_on_the_main_loop():
    woken, released, finished = threading.Event(), threading.Event(), []
    jobs = Jobs(woken.set)
    for _ in range(2):
        jobs.start("kind", "key", released.wait, lambda _: finished.append(threading.get_ident()))
    released.set()
    assert woken.wait(60) and [*jobs.running("kind")] == ["key"]
    assert (jobs.collect(), finished, [*jobs.running("kind")]) == (
        True,
        [threading.get_ident()],
        [],
    )


def test_a_thread_that_cannot_start_is_a_failed_job(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    jobs, outcomes = Jobs(lambda: None), []
    jobs.start("kind", "key", lambda: None, outcomes.append)
    assert jobs.collect() and not jobs.running("kind")
    assert isinstance(outcomes[0].exception(), RuntimeError)
