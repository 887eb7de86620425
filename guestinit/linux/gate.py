"""Has the kernel refuse a new mount of a vacated address, which would reach the moved server.

Such a mount shares the moved mounts' connection, so no firewall can tell it from them. The gate is
in the kernel's own path for a mount. It must see a mount begin in order to judge it, so it is
loaded as soon as there is one that could move. It is pinned, and so outlives the daemon, only while
an address is vacated.
"""

import logging
import os
import resource
import shutil
import struct
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Optional

from guestinit.errors import GuestinitError
from guestinit.linux import bpf, btf, gatecode, libc
from guestinit.linux.gatecode import VACATED
from guestinit.model import Check, Mount, Move, Vacancy
from guestinit.runtime import child
from guestinit.runtime.logs import cause

log = logging.getLogger(__name__)

_PINS = "sys/fs/bpf/guestinit"
_PARTS = ("noting", "judging", "table")  # the table is pinned last
_LAPSE = 30 * 10**9  # nanoseconds
_NEVER = 2**64 - 1
_MOST_ENTRIES, _MOST_SOURCES = 4096, 64  # in all, and for one address
_NO_TYPES = "this kernel has no BTF"


def vacated(mounts: Sequence[Mount]) -> dict[str, tuple[Mount, ...]]:
    found = defaultdict(list)
    for mount in mounts:
        for address in _ways_to(mount) - {mount.address if mount.route.is_whole else ""}:
            found[address].append(mount)
    return {address: tuple(moved) for address, moved in found.items()}


def standing_words(address: str, moved: Sequence[Mount]) -> set[str]:
    """A redirect takes every connection. After a repoint, a mount that gets a client of its own,
    as one of another version does, really reaches the address."""
    is_taken = any(not mount.route.is_whole or mount.route.via == address for mount in moved)
    return {VACATED} if is_taken else {VACATED, address}


def newcomer(moves: Sequence[Move], mounts: Sequence[Mount]) -> Optional[Mount]:
    """A mount that would go along, and was made after the proof."""
    proven = {mount.device for move in moves for mount in move.mounts}
    groups = {mount.group for mount in mounts if mount.device in proven} - {""}
    return next((m for m in mounts if m.group in groups and m.device not in proven), None)


def _ways_to(mount: Mount) -> set[str]:
    return {mount.first_address, mount.route.via} - {""}


def _words_in(table: int) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for address, word in map(gatecode.entry, bpf.keys(table, gatecode.KEY_SIZE)):
        found.setdefault(address, set()).add(word)
    return found


@contextmanager
def _unlimited_locked_memory() -> Iterator[None]:
    """Before Linux 5.11, that is what BPF's maps count as."""
    before = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, before)


class Gate:
    def __init__(
        self,
        root: Path,
        mounts: Callable[[], Sequence[Mount]],
        forwarded: Callable[[], Collection[str]],
    ) -> None:
        """A `forwarded` address is not vacated: its new mounts are meant to follow the others."""
        self._root, self._pins = root, root / _PINS
        self._mounts, self._forwarded = mounts, forwarded
        self._lock = threading.Lock()
        self._parts: dict[str, int] = {}
        self._words: dict[str, set[str]] = {}  # what the table has, by address
        self._kept: Mapping[str, tuple[Mount, ...]] = {}  # the vacancies that it was last told of
        self._failure = ""
        self._moving: list[set[str]] = []  # the addresses that each move under way is leaving

    def vacancies(self, mounts: Sequence[Mount]) -> tuple[Vacancy, ...]:
        found = sorted(self._vacated(mounts).items())
        return tuple(Vacancy(*each, self._failure) for each in found)

    def check(self) -> Check:
        name = "vacated addresses"
        with self._lock:
            self._open(load=os.geteuid() == 0 and any(mount.group for mount in self._mounts()))
        lack = self._failure if (self._root / btf.FOLDER / "vmlinux").exists() else _NO_TYPES
        if not lack:
            return Check(name, True, "the kernel refuses a mount that would reach a moved server")
        risk = f"a new mount of one would reach the moved server: {lack}"
        fix = "use Linux 5.10 or later (6.4 on arm64), built with CONFIG_DEBUG_INFO_BTF"
        return Check(name, True, risk, fix, warning=True)

    def is_in_use(self) -> bool:
        return os.path.exists(self._pins / "table")

    @contextmanager
    def closed_for(self, moves: Sequence[Move]) -> Iterator[None]:
        """Closes before the first connection goes elsewhere."""
        leaving: set[str] = set()
        with self._lock:
            for move in moves:
                ways = {way for mount in move.mounts for way in _ways_to(mount)}
                # Only then could a mount be made just now, and go along to where it is unproven.
                is_risky = move.planned and not move.is_same_server
                ways -= {move.address, *(() if is_risky else self._forwarded())}
                leaving |= ways
                for address in ways if self._open(load=not self._failure) else ():
                    # What a look has admitted holds for as long as the server is the same.
                    kept_out = {address} if move.is_same_server else None
                    self._write(address, {VACATED: _NEVER}, replacing=kept_out)
            self._moving.append(leaving)
        try:
            if late := newcomer(moves, self._mounts()):
                path = late.mountpoint or "another mount"
                raise GuestinitError(f"{path} has just been made, and must be proven too")
            yield
        finally:
            with self._lock:
                self._moving.remove(leaving)
            self.keep()

    def prepare(self, mounts: Sequence[Mount]) -> None:
        with self._lock:
            self._open(load=any(mount.group for mount in mounts))

    def keep(self, may_load: bool = False) -> None:
        """Brings it in line with the kernel's mounts."""
        with self._lock:
            mounts = self._mounts()
            vacancies, moving = self._vacated(mounts), set[str]().union(*self._moving)
            self._kept = vacancies
            if not self._open(load=may_load and bool(vacancies)):
                return
            for address in vacancies.keys() - moving:
                words = standing_words(address, vacancies[address])
                self._write(address, dict.fromkeys(words, _NEVER), replacing={address})
            for address in self._words.keys() - vacancies.keys() - moving:
                self._write(address, {})
            if not (vacancies or moving):
                shutil.rmtree(self._pins, ignore_errors=True)
            while self._parts and not (mounts or moving):
                os.close(self._parts.popitem()[1])

    def admit(self, vacancy: Vacancy, sources: Collection[str]) -> None:
        address, until = vacancy.address, time.monotonic_ns() + _LAPSE
        leases = dict.fromkeys(sorted(sources)[:_MOST_SOURCES], until)
        with self._lock:
            is_current = self._kept.get(address) == vacancy.mounts
            if self._parts and is_current and not any(address in each for each in self._moving):
                standing = dict.fromkeys(standing_words(address, vacancy.mounts), _NEVER)
                self._write(address, {**standing, **leases})

    def _vacated(self, mounts: Sequence[Mount]) -> dict[str, tuple[Mount, ...]]:
        forwarded = self._forwarded()
        return {at: moved for at, moved in vacated(mounts).items() if at not in forwarded}

    def _write(
        self, address: str, words: Mapping[str, int], replacing: Optional[Collection[str]] = None
    ) -> None:
        """Gives an address these words, in place of those or else of all others."""
        table, present = self._parts["table"], self._words.setdefault(address, set())
        for word, until in words.items():
            if (key := gatecode.key(address, word))[gatecode.KEY_SIZE - 2] == 0:  # not cut short
                bpf.put(table, key, struct.pack("=Q", until))
                present.add(word)
        for word in present.intersection(present if replacing is None else replacing) - {*words}:
            bpf.delete(table, gatecode.key(address, word))
            present.remove(word)
        if not present:
            del self._words[address]
        if words and not self.is_in_use():
            self._pin()

    def _open(self, load: bool) -> bool:
        """A kernel that cannot have a gate is no reason to leave a mount hanging."""
        try:
            if not self._parts and self.is_in_use():
                self._parts = {part: bpf.pinned(self._pins / part) for part in _PARTS}
                self._words = _words_in(self._parts["table"])
            elif not self._parts and load:
                with _unlimited_locked_memory():
                    self._parts, self._words, self._failure = self._load(), {}, ""
        except (OSError, GuestinitError) as error:
            if not self._failure:
                log.warning("a new mount of a vacated address cannot be refused: %s", cause(error))
            self._failure = cause(error)
        return bool(self._parts)

    def _load(self) -> dict[str, int]:
        folder, task = self._root / btf.FOLDER, "reading the kernel's types"
        if not (folder / "vmlinux").exists():
            raise GuestinitError(_NO_TYPES)
        kernel = child.call(task, 30, btf.look_up, folder, gatecode.MODULES, gatecode.NAMES)
        network = (self._root / "proc/self/ns/net").stat().st_ino
        with ExitStack() as undo:

            def held(descriptor: int) -> int:
                undo.callback(os.close, descriptor)
                return descriptor

            # Each processor sets 128 notes aside for itself.
            room = 256 * ((os.cpu_count() or 1) + 2)
            notes = held(bpf.create(bpf.LRU_HASH, 8, gatecode.KEY_SIZE, room))
            table = held(bpf.create(bpf.HASH, gatecode.KEY_SIZE, 8, _MOST_ENTRIES))
            try:
                noting = gatecode.noting(kernel, notes, network), kernel[gatecode.ON_OPTION]
                judging = gatecode.judging(kernel, notes, table), kernel[gatecode.ON_MOUNT]
            except KeyError as error:
                raise GuestinitError(f"this kernel has no {error}") from error
            parts = held(bpf.attach(*noting)), held(bpf.attach(*judging)), table
            return dict(zip(_PARTS, map(os.dup, parts)))

    def _pin(self) -> None:
        try:
            if not os.path.ismount(self._pins.parent):
                libc.mount_bpffs(str(self._pins.parent))
            shutil.rmtree(self._pins, ignore_errors=True)
            self._pins.mkdir()
            for part in _PARTS:
                bpf.pin(self._parts[part], self._pins / part)
        except OSError as error:
            log.debug("the gate will not outlive guestinit: %s", cause(error))
