"""The bpf system call, and as much of an assembler as the mount gate needs."""

import ctypes
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Union

from guestinit.linux import libc

HASH, LRU_HASH = 1, 9
R0, R1, R2, R3, R4, R6, R7, STACK = 0, 1, 2, 3, 4, 6, 7, 10
# The kernel's helper functions.
LOOKUP, UPDATE, DELETE, NOW, THREAD, READ, READ_TEXT = 1, 2, 3, 5, 14, 113, 115

_CREATE, _UPDATE, _DELETE, _NEXT_KEY, _LOAD, _PIN, _GET, _ATTACH = 0, 2, 3, 4, 5, 6, 7, 17
_TRACING, _MODIFY_RETURN = 26, 26
_LICENCE = b"Dual MPL/GPL"  # the kernel lends READ only to a program that the GPL can cover


class Instruction(NamedTuple):
    code: int
    target: int = 0
    source: int = 0
    offset: Union[int, str] = 0  # a jump names its label
    value: int = 0


Code = list[Union[Instruction, str]]  # a string is a label


def constant(target: int, value: int) -> Code:
    return [Instruction(0xB7, target, value=value)]


def copy(target: int, source: int, plus: int = 0) -> Code:
    code: Code = [Instruction(0xBF, target, source)]
    return [*code, Instruction(0x07, target, value=plus)] if plus else code


def load(target: int, source: int, offset: int = 0) -> Code:
    return [Instruction(0x79, target, source, offset)]


def store(offset: int, source: int) -> Code:
    return [Instruction(0x7B, STACK, source, offset)]


def clear(offset: int, size: int) -> Code:
    return [Instruction(0x7A, STACK, offset=at) for at in range(offset, offset + size, 8)]


def call(helper: int) -> Code:
    return [Instruction(0x85, value=helper)]


def call_on(helper: int, table: int, key: int) -> Code:
    """For a helper that takes a map, and a key that is on the stack."""
    return [
        Instruction(0x18, R1, 1, 0, table),
        Instruction(0),
        *copy(R2, STACK, key),
        *call(helper),
    ]


def if_null(register: int, label: str) -> Code:
    return [Instruction(0x15, register, offset=label)]


def if_greater(register: int, other: int, label: str) -> Code:
    return [Instruction(0x2D, register, other, label)]


def unless_equal(register: int, value: int, label: str) -> Code:
    """Compares the lower 32 bits."""
    return [Instruction(0x56, register, offset=label, value=value)]


def leave(result: int) -> Code:
    return [*constant(R0, result), Instruction(0x95)]


def assemble(code: Code) -> bytes:
    """For a little-endian machine."""
    labels: dict[str, int] = {}
    instructions: list[Instruction] = []
    for line in code:
        if isinstance(line, str):
            labels[line] = len(instructions)
        else:
            instructions.append(line)
    packed = b""
    for following, (operation, target, source, offset, value) in enumerate(instructions, 1):
        distance = labels[offset] - following if isinstance(offset, str) else offset
        packed += struct.pack("<BBhI", operation, source << 4 | target, distance, value % 2**32)
    return packed


def create(kind: int, key_size: int, value_size: int, entries: int) -> int:
    return _call(_CREATE, "4I", kind, key_size, value_size, entries)


def put(table: int, key: bytes, value: bytes) -> None:
    _call(_UPDATE, "QQQ", table, key, value)


def delete(table: int, key: bytes) -> None:
    _call(_DELETE, "QQ", table, key)


def keys(table: int, size: int) -> Iterator[bytes]:
    key = ctypes.create_string_buffer(size)  # one that is not there leads to the first
    with suppress(FileNotFoundError):
        while True:
            _call(_NEXT_KEY, "QQQ", table, key.raw, ctypes.addressof(key))
            yield key.raw


def attach(code: Code, function: int) -> int:
    """Runs it before one of the kernel's `security_` functions, whose result it gives unless that
    is 0. It stays for as long as the descriptor is open, or pinned."""
    text = assemble(code)
    fields = _TRACING, len(text) // 8, text, _LICENCE, _MODIFY_RETURN, function
    program = _call(_LOAD, "IIQQ44xI36xI", *fields)
    try:
        return _call(_ATTACH, "8xI", program)
    finally:
        os.close(program)


def pin(descriptor: int, path: Path) -> None:
    _call(_PIN, "QI", bytes(path), descriptor)


def pinned(path: Path) -> int:
    return _call(_GET, "Q", bytes(path))


def _call(command: int, layout: str, *fields: Union[int, bytes]) -> int:
    """Bytes are passed by their address."""
    held = [f if isinstance(f, int) else ctypes.create_string_buffer(f) for f in fields]
    numbers = (each if isinstance(each, int) else ctypes.addressof(each) for each in held)
    return libc.bpf(command, struct.pack(f"={layout}", *numbers))
