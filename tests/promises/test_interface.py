"""A program that was written against the first release keeps working."""

import json
from importlib import import_module
from pathlib import Path

import pytest

from tests.promises import surface

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())
PYTHON = RELEASED.pop("Python")


@pytest.mark.parametrize("kind", RELEASED)
def test_every_released_name_is_still_offered(kind):
    assert set(RELEASED[kind]) - set(surface.names()[kind]) == set()


def find(name):
    """Wherever it is defined now."""
    parts = name.split(".")
    depth = 2 if ".".join(parts[:2]) in surface.WHOLE else 1
    thing = import_module(".".join(["guestinit", *parts[:depth]]))
    for part in parts[depth:]:
        thing = getattr(thing, part)
    return getattr(thing, "fget", thing)


def is_compatible(released, now):
    """The same parameters in the same order, and any new ones last, with defaults."""
    kept = all(new in (old, f"{old}=") for old, new in zip(released, now))
    return kept and len(now) >= len(released) and all(p[-1] == "=" for p in now[len(released) :])


def test_every_released_function_and_class_is_called_as_before():
    now = {name: surface.parameters(find(name)) for name in PYTHON}
    assert {n: now[n] for n, was in PYTHON.items() if not is_compatible(was.split(), now[n])} == {}


@pytest.mark.parametrize("now", ["a", "a b", "b= a", "a b= c", "a c= b="])
def test_a_break_would_be_noticed(now):
    assert not is_compatible(["a", "b="], now.split())
