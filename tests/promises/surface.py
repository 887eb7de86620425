"""What a release offers to programs. `released.json` is this module's output at commit de17204."""

import json
import re
from pathlib import Path

import click

import guestinit
from guestinit.cli import output, root
from guestinit.inputs import settings, volumes
from guestinit.plan import Decision
from guestinit.status import metrics
from guestinit.status.documents import volume_status

STATUS = {
    "brand": "kvm",
    "health": "ok",
    "volumes": [volume_status(Decision("data", "/data", "mounted"))],
    "addresses": [{"address": "192.0.2.7", "state": "attached"}],
    "metadata": {"age": 1, "budget": 1},
    "sources": {"dns": {"fetches": 0, "errors": 0, "error": None}},
    "problems": [],
    "servers": {},
}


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
    print(json.dumps(names(), indent=1))
