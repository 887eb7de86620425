"""The kinds of guest, and how to tell which one this is."""

import os
from importlib import import_module
from pathlib import Path

from guestinit.brands.base import Brand
from guestinit.config import Config
from guestinit.errors import ConfigError
from guestinit.model import Machine

# Each brand's class, in the module of the brand's name. Only the one in use is imported, since
# one system's modules need not load on another.
BRANDS = {"kvm": "Kvm", "lx": "Lx", "smartos": "SmartOS"}


def detect(system: str, version: str) -> str:
    """The brand of a guest with this `uname -s` and `uname -v`."""
    if system == "Linux":
        return "lx" if version == "BrandZ virtual linux" else "kvm"
    if system == "SunOS":
        return "smartos"
    raise ConfigError(f"guestinit runs on Linux and SmartOS, and this system is {system}")


def load(config: Config, root: Path = Path("/")) -> Brand:
    name = _chosen(config)
    brand: type[Brand] = getattr(import_module(f"{__name__}.{name}"), BRANDS[name])
    return brand(config, root)


def machine(config: Config) -> Machine:
    """A VM's movers would take half of the time that `status` needs, so they are not loaded."""
    if _chosen(config) != "kvm":
        return load(config).machine()
    from guestinit.linux.machine import identify

    return identify(Path("/"), config.run_dir)


def _chosen(config: Config) -> str:
    name = config.brand
    if name == "auto":
        name = detect(os.uname().sysname, os.uname().version)
    if name not in BRANDS:
        raise ConfigError(f"there is no brand {name!r}: choose from auto, {', '.join(BRANDS)}")
    return name
