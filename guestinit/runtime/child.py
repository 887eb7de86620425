"""Child processes with deadlines, for every call that a dead server could block."""

import contextlib
import gc
import os
import pickle
import pkgutil
import select
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, Callable, NamedTuple, NoReturn, Optional, TypeVar, cast

from guestinit.errors import GuestinitError, HungError

T = TypeVar("T")

# `call` says what makes forking beside threads safe.
warnings.filterwarnings("ignore", ".*fork", DeprecationWarning, __name__)

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_GRACE = 0.2  # seconds that a killed child gets to go
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM)
_MOST_OUTPUT = 1 << 25
_MARK = "guestinit reply "

# Children that outlived SIGKILL, by task, each with a test of whether it has gone since.
_stuck: dict[str, Callable[[], bool]] = {}
_running: dict[int, float] = {}  # each with the time that it gets to finish, when we exit
_exiting = threading.Event()


class Result(NamedTuple):
    status: int
    output: str  # standard output and error together


def search_path() -> str:
    """Init may start us with a PATH that lacks the administrator's programs."""
    return os.pathsep.join(filter(None, [os.environ.get("PATH"), _PATH]))


def run(
    argv: Sequence[str],
    timeout: float,
    task: Optional[str] = None,
    before: Optional[Callable[[], None]] = None,
    grace: float = 0,
) -> Result:
    """Runs a program without a shell. `task` names it in errors and keeps it from piling up."""
    task = task or " ".join(argv)
    _refuse_if_stuck(task)
    try:
        process = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "PATH": search_path(), "LC_ALL": "C"},
            start_new_session=True,
            preexec_fn=before,
        )
    except OSError as error:
        raise GuestinitError(f"cannot run {argv[0]}: {error.strerror}") from error
    assert process.stdout is not None
    with process.stdout as pipe:
        output = _await(
            task, process.pid, pipe.fileno(), lambda: process.poll() is not None, timeout, grace
        )
    return Result(process.returncode, output.decode(errors="replace").strip())


def call(task: str, timeout: float, function: Callable[..., T], *arguments: object) -> T:
    """Calls a function in a forked child, which starts far sooner than a new interpreter.

    Other threads' locks are copied as they stand, so the function must neither log nor import.
    """
    _refuse_if_stuck(task)
    reader, writer = os.pipe()
    try:
        try:
            # Python would swallow an interrupt that came while its fork hooks ran.
            signal.pthread_sigmask(signal.SIG_BLOCK, _INTERRUPTS)
            pid = os.fork()
            if pid == 0:
                _serve(partial(function, *arguments), writer, timeout)
        finally:
            os.close(writer)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _INTERRUPTS)
        reply = _await(task, pid, reader, lambda: os.waitpid(pid, os.WNOHANG)[0] != 0, timeout)
    finally:
        os.close(reader)
    return cast(T, _unpack(reply, f"{task} was killed"))


def call_fresh(task: str, timeout: float, function: str, argument: object) -> Any:
    """Calls "MODULE:NAME" in a new interpreter, so that its libraries stay out of the daemon."""
    # It finds modules where we do, and never in the current directory.
    path = list(filter(None, sys.path))
    program = f"import sys; sys.path[:] = {path!r}; from {__name__} import _main; _main()"
    output = run(
        [sys.executable, "-c", program, function, pickle.dumps(argument).hex()], timeout, task
    ).output
    # Libraries' warnings share the output, so the reply is the line that is marked.
    reply = bytes.fromhex(output.partition(_MARK)[2].partition("\n")[0])
    last = output.rpartition("\n")[2] or "the process was killed"
    return _unpack(reply, f"{task} failed: {last}")


def is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (OSError, OverflowError) as error:
        return isinstance(error, PermissionError)
    return pid > 0


def kill_all() -> None:
    """Before an exit, so that no mount arrives after we have reported it missing."""
    _exiting.set()
    began = time.monotonic()
    for pid, grace in sorted(_running.copy().items(), key=lambda child: child[1]):
        while pid in _running and time.monotonic() < began + grace:
            time.sleep(0.02)
        if pid in _running:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
    _exiting.clear()


def reap() -> None:
    """Forgets the stuck children that the kernel has let go."""
    for task, gone in _stuck.copy().items():
        with contextlib.suppress(ChildProcessError):  # another thread was quicker
            if gone():
                _stuck.pop(task, None)


def _refuse_if_stuck(task: str) -> None:
    reap()
    if _exiting.is_set():
        raise GuestinitError(f"{task} was not begun, since guestinit is stopping")
    if task in _stuck:
        raise HungError(f"{task} is still stuck from an earlier attempt")


def _main() -> None:
    function = pkgutil.resolve_name(sys.argv[1])
    argument = pickle.loads(bytes.fromhex(sys.argv[2]))
    # To unpack any other error, the daemon might have to import the library that defines it.
    print(_MARK + _pack(partial(function, argument), GuestinitError).hex(), flush=True)


def _pack(function: Callable[[], object], passed_on: type[Exception]) -> bytes:
    try:
        return pickle.dumps((function(), None))
    except passed_on as error:
        return pickle.dumps((None, error))


def _unpack(reply: bytes, if_lost: str) -> object:
    try:
        value, error = pickle.loads(reply)
    except (EOFError, pickle.UnpicklingError):
        raise GuestinitError(if_lost) from None
    if error:
        raise error
    return value


def _serve(function: Callable[[], object], writer: int, timeout: float) -> NoReturn:
    try:
        # A collected file object would close a descriptor number that is in use again.
        gc.disable()
        signal.set_wakeup_fd(-1)
        os.setsid()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _INTERRUPTS)
        # If the agent is killed, nobody else will keep the deadline.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, timeout + 1)
        # A stuck child must not hold our locks or keep our output open.
        os.closerange(0, writer)
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            if descriptor > writer:
                with contextlib.suppress(OSError):
                    os.close(descriptor)
        reply = _pack(function, Exception)
        with open(writer, "wb") as pipe:
            pipe.write(reply)
    finally:
        os._exit(0)


def _await(
    task: str, pid: int, pipe: int, gone: Callable[[], bool], timeout: float, grace: float = 0
) -> bytes:
    deadline = time.monotonic() + timeout
    output = bytearray()
    poller = select.poll()
    poller.register(pipe, select.POLLIN)

    def read(seconds: float) -> Optional[bytes]:
        chunk = os.read(pipe, 65536) if poller.poll(seconds * 1000) else None
        if chunk and len(output) < _MOST_OUTPUT:
            output.extend(chunk)
        return chunk

    _running[pid] = grace
    try:
        # Its exit ends the wait, not the pipe's: a service that it started may keep that open.
        while not gone():
            if time.monotonic() > deadline:
                _kill(task, pid, gone)
                raise HungError(f"{task} did not finish in {timeout:g} s")
            if read(0.05) == b"":
                time.sleep(0.002)
    finally:
        del _running[pid]
    while read(0) and time.monotonic() < deadline + _GRACE:
        pass
    return bytes(output)


def _kill(task: str, pid: int, gone: Callable[[], bool]) -> None:
    for send in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError):
            send(pid, signal.SIGKILL)
    time.sleep(_GRACE)
    if not gone():
        _stuck[task] = gone
