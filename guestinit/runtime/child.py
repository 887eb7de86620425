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
from collections.abc import Container, Sequence
from functools import partial
from typing import Any, Callable, NamedTuple, Optional, TypeVar, Union, cast

from guestinit.errors import GuestinitError, HungError
from guestinit.runtime import jobs, programs

T = TypeVar("T")

# `call` says what makes forking beside threads safe.
warnings.filterwarnings("ignore", ".*fork", DeprecationWarning, __name__)

_GRACE = 0.2  # seconds that a killed child gets to go
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM)
_MOST_OUTPUT = 1 << 25
_MARK = "guestinit reply "
_NOT_STARTED = "guestinit could not start it: "

_stuck: dict[str, "_Process"] = {}  # children that outlived SIGKILL, by task
_running: dict[int, float] = {}  # each with the time that it gets to finish, when we exit
_exiting = threading.Event()


class Result(NamedTuple):
    status: int
    output: str  # standard output and error together


class _Forked:
    """A copy of this process, which does some work and exits. As much of a Popen as we need."""

    def __init__(self, work: Callable[[], object], kept: Container[Optional[int]]) -> None:
        """Of our descriptors it has only those `kept`, so that a stuck one holds no lock."""
        self.returncode: Optional[int] = None
        try:
            # Python would swallow an interrupt that came while its fork hooks ran.
            signal.pthread_sigmask(signal.SIG_BLOCK, _INTERRUPTS)
            self.pid = os.fork()
            if self.pid == 0:
                try:
                    _detach(kept)
                    work()
                finally:
                    os._exit(1)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _INTERRUPTS)

    def poll(self) -> Optional[int]:
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode


_Process = Union[_Forked, "subprocess.Popen[bytes]"]


def run(
    argv: Sequence[str],
    timeout: float,
    task: Optional[str] = None,
    before: Optional[Callable[[], None]] = None,
    grace: float = 0,
    is_hook: bool = False,
    stdin: Optional[int] = None,
) -> Result:
    """Runs a program without a shell. `task` names it in errors and keeps it from piling up.

    Only a hook is looked for on remote file systems, and then by its child. The child calls
    `before`, under the rules of `call`.
    """
    search = programs.Search()
    program = argv[0] if is_hook or "/" in argv[0] else search.find(argv[0])
    if program is None:
        raise GuestinitError(f"cannot run {argv[0]}: it is in no local folder of PATH")
    environment = search.environment(is_hook)

    def become(output: int) -> None:
        try:
            source = os.open(os.devnull, os.O_RDWR) if stdin is None else stdin
            for standard, descriptor in enumerate([source, output, output]):
                os.set_inheritable(os.dup2(descriptor, standard), True)
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            if not is_hook:
                os.chdir("/")
            if before:
                before()
            os.execvpe(program, list(argv), environment)
        except (OSError, ValueError) as error:
            os.write(output, f"{_NOT_STARTED}{getattr(error, 'strerror', error)}".encode())

    def start(output: int) -> _Process:
        if before or is_hook or not search.is_local_binary(program):
            return _Forked(partial(become, output), (stdin, output))
        # This takes a third of the time, which a move's pause would feel. But it waits for the
        # start with no deadline, and may stop our other threads meanwhile.
        return subprocess.Popen(
            argv,
            executable=program,
            stdin=subprocess.DEVNULL if stdin is None else stdin,
            stdout=output,
            stderr=output,
            cwd="/",
            env=environment,
            start_new_session=True,
        )

    try:
        status, output = _supervise(task or " ".join(argv), start, timeout, grace)
    except OSError as error:
        raise GuestinitError(f"cannot run {argv[0]}: {error.strerror}") from error
    text = output.decode(errors="replace").strip()
    if text.startswith(_NOT_STARTED):
        raise GuestinitError(f"cannot run {argv[0]}: {text.removeprefix(_NOT_STARTED)}")
    return Result(status, text)


def call(task: str, timeout: float, function: Callable[..., T], *arguments: object) -> T:
    """Calls a function in a forked child, which starts far sooner than a new interpreter.

    Other threads' locks are copied as they stand, so the function must neither log nor import.
    """

    def serve(output: int) -> None:
        # If the agent is killed, nobody else will keep the deadline.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, timeout + 1)
        _send(output, _pack(partial(function, *arguments), Exception))

    _, reply = _supervise(task, lambda output: _Forked(partial(serve, output), [output]), timeout)
    return cast(T, _unpack(reply, f"{task} was killed"))


def call_fresh(task: str, timeout: float, function: str, argument: object) -> Any:
    """Calls "MODULE:NAME" in a new interpreter, since its libraries would slow our forks."""
    # It finds modules where we do, and never in the current directory.
    path = list(filter(None, sys.path))
    program = f"import sys; sys.path[:] = {path!r}; from {__name__} import _main; _main()"
    reader, writer = os.pipe()
    jobs.submit(partial(_send, writer, pickle.dumps(argument)))  # it may not fit in the pipe
    try:
        output = run([sys.executable, "-c", program, function], timeout, task, stdin=reader).output
    finally:
        os.close(reader)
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
    for task, process in _stuck.copy().items():
        with contextlib.suppress(ChildProcessError):  # another thread was quicker
            if process.poll() is not None:
                _stuck.pop(task, None)


def _main() -> None:
    function = pkgutil.resolve_name(sys.argv[1])
    argument = pickle.load(sys.stdin.buffer)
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


def _send(descriptor: int, content: bytes) -> None:
    with open(descriptor, "wb") as pipe:
        pipe.write(content)


def _detach(kept: Container[Optional[int]]) -> None:
    # A collected file object would close a descriptor number that is in use again.
    gc.disable()
    signal.set_wakeup_fd(-1)
    os.setsid()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _INTERRUPTS)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor not in kept:
            with contextlib.suppress(OSError):
                os.close(descriptor)


def _supervise(
    task: str, start: Callable[[int], _Process], timeout: float, grace: float = 0
) -> tuple[int, bytes]:
    """The exit status of the child, and what it wrote to the descriptor that `start` is given."""
    reap()
    if _exiting.is_set():
        raise GuestinitError(f"{task} was not begun, since guestinit is stopping")
    if task in _stuck:
        raise HungError(f"{task} is still stuck from an earlier attempt")
    (reader, writer), output, poller = os.pipe(), bytearray(), select.poll()
    poller.register(reader, select.POLLIN)

    def read(seconds: float) -> Optional[bytes]:
        chunk = os.read(reader, 65536) if poller.poll(seconds * 1000) else None
        if chunk and len(output) < _MOST_OUTPUT:
            output.extend(chunk)
        return chunk

    with contextlib.ExitStack() as undo:
        undo.callback(os.close, reader)
        try:
            process = start(writer)
        finally:
            os.close(writer)
        deadline = time.monotonic() + timeout
        _running[process.pid] = grace
        undo.callback(_running.pop, process.pid)
        # Its exit ends the wait, not the pipe's: a service that it started may keep that open.
        while (status := process.poll()) is None:
            if time.monotonic() > deadline:
                _kill(task, process)
                raise HungError(f"{task} did not finish in {timeout:g} s")
            if read(0.05) == b"":
                time.sleep(0.002)
        while read(0) and time.monotonic() < deadline + _GRACE:
            pass
    return status, bytes(output)


def _kill(task: str, process: _Process) -> None:
    for send in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError):
            send(process.pid, signal.SIGKILL)
    time.sleep(_GRACE)
    if process.poll() is None:
        _stuck[task] = process
