"""What a release offers to programs. `released.json` is this module's output at commit 2f17725."""

import enum
import inspect
import json
import re
from importlib import import_module
from pathlib import Path

import click

import guestinit
from guestinit.cli import output, root
from guestinit.inputs import settings, volumes
from guestinit.status import metrics

BY_ALL = ["plan", "sources", "addresses"]
WHOLE = [
    "front",
    "status",
    "config",
    "model",
    "errors",
    "brands",
    "inputs.settings",
    "mdata.client",
]
STATUS = {
    "brand": "kvm",
    "health": "ok",
    "volumes": [{"name": "data", "state": "mounted"}],
    "addresses": [{"address": "192.0.2.7", "state": "attached"}],
    "metadata": {"age": 1, "budget": 1},
    "sources": {"dns": {}},
}


def parameters(thing):
    """In order. A `=` marks one that may be left out."""
    if isinstance(thing, enum.EnumMeta):  # the others are Python's own, and vary with its version
        return ["value"]
    try:
        found = inspect.signature(thing).parameters.values()
    except ValueError:  # an exception that takes what Exception does
        return []
    return [each.name + "=" * (each.default is not each.empty) for each in found]


def python_names():
    things = {"cli.main": import_module("guestinit.cli").main}
    for name in BY_ALL + WHOLE:
        module = import_module(f"guestinit.{name}")
        for key, thing in vars(module).items():
            is_own = callable(thing) and getattr(thing, "__module__", None) == module.__name__
            if key in module.__all__ if name in BY_ALL else is_own and key[0] != "_":
                things[f"{name}.{key}"] = thing
    for name, thing in list(things.items()):
        for key, member in vars(thing).items() if inspect.isclass(thing) else ():
            if key[0] != "_" and (inspect.isfunction(member) or isinstance(member, property)):
                things[f"{name}.{key}"] = getattr(member, "fget", member)
    return things


def commands(command=root, path="guestinit"):
    yield path
    for parameter in command.params:
        yield from (f"{path} {name}" for name in [*parameter.opts, *parameter.secondary_opts])
    for name in command.list_commands(None) if isinstance(command, click.Group) else ():
        yield from commands(command.get_command(None, name), f"{path} {name}")


def fields(schema, path):
    """Each field's place, and the values of those that are a choice."""
    if isinstance(schema, dict):
        yield from (f"{path}.{name}" for name in schema.get("properties", ()))
        yield from (f"{path}={value}" for value in schema.get("enum", ()))
    for key, inner in schema.items() if isinstance(schema, dict) else ():
        yield from fields(inner, path if key in ("properties", "items") else f"{path}.{key}")


def names():
    schemas = sorted((Path(guestinit.__file__).parents[1] / "docs/schemas").iterdir())
    samples = re.findall(r"(?m)^(guestinit_\S+) ", metrics.render(STATUS))
    codes = ("OK", "FAILED", "USAGE", "ATTENTION", "INTERRUPTED")
    return {
        "commands": sorted(commands()),
        "exit codes": [f"{name}={getattr(output, name)}" for name in codes],
        "settings": sorted(settings.SETTINGS),
        "volume fields": sorted(volumes.FIELDS),
        "metrics": sorted({re.sub(r'version="[^"]*"', "version", each) for each in samples}),
        "JSON": sorted(f for s in schemas for f in fields(json.loads(s.read_text()), s.stem)),
    }


if __name__ == "__main__":
    calls = {name: " ".join(parameters(thing)) for name, thing in python_names().items()}
    print(json.dumps({**names(), "Python": calls}, indent=1))
