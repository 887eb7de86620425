"""A Linux guest's init system: whether it will start guestinit, and its commands."""

import glob
from pathlib import Path
from typing import NamedTuple, Optional

from guestinit.errors import GuestinitError
from guestinit.model import Check
from guestinit.runtime import child

_TIMEOUT = 20
_SERVICES = {"boot service": "guestinit-boot", "daemon service": "guestinit"}


class _Init(NamedTuple):
    """Paths are patterns beneath the root, in which {} is a service's name."""

    name: str
    running: str
    installed: tuple[str, ...]
    enabled: tuple[str, ...]
    enable: str
    control: str


_UNIT_FOLDERS = ("etc", "usr/local/lib", "usr/lib", "lib")
# The first that is running counts: OpenRC is often started by sysvinit.
_INITS = (
    _Init(
        "systemd",
        "run/systemd/system",
        tuple(f"{folder}/systemd/system/{{}}.service" for folder in _UNIT_FOLDERS),
        tuple(f"{folder}/systemd/system/*.wants/{{}}.service" for folder in _UNIT_FOLDERS),
        "systemctl enable --now {0}",
        "systemctl {1} {0}",
    ),
    _Init(
        "openrc",
        "run/openrc/softlevel",
        ("etc/init.d/{}",),
        ("etc/runlevels/*/{}",),
        "rc-update add {0} default && rc-service {0} start",
        "rc-service --nodeps {0} {1}",
    ),
    _Init(
        "sysvinit",
        "etc/rc[2-5].d",
        ("etc/init.d/{}",),
        ("etc/rc[S2-5].d/S[0-9][0-9]{}",),
        "update-rc.d {0} defaults && update-rc.d {0} enable && service {0} start",
        "/etc/init.d/{0} {1}",
    ),
)


def checks(root: Path) -> list[Check]:
    if (init := _running(root)) is None:
        fix = "have init run `guestinit boot` once the network is up, then keep `guestinit run` up"
        return [Check("init system", False, "found none of systemd, OpenRC and sysvinit", fix)]
    return [_check(root, init, *service) for service in _SERVICES.items()]


def control(root: Path, service: str, verb: str) -> None:
    if (init := _running(root)) is None:
        raise GuestinitError(f"found none of systemd, OpenRC and sysvinit to {verb} {service}")
    command = init.control.format(service, verb)
    result = child.run(command.split(), _TIMEOUT, command)
    if result.status:
        raise GuestinitError(f"`{command}` failed: {' '.join(result.output.split())}")


def _running(root: Path) -> Optional[_Init]:
    return next((init for init in _INITS if _find(root, init.running)), None)


def _check(root: Path, init: _Init, name: str, service: str) -> Check:
    def find(patterns: tuple[str, ...]) -> list[Path]:
        return [path for pattern in patterns for path in _find(root, pattern.format(service))]

    files = find(init.installed)
    enable = init.enable.format(service)
    if not files:
        fix = f"install the files in brands/kvm/{init.name}, then run: {enable}"
        return Check(name, False, f"{service} is not installed for {init.name}", fix)
    if files[0].is_symlink() and files[0].readlink() == Path("/dev/null"):
        return Check(name, False, f"{service} is masked", f"systemctl unmask {service} && {enable}")
    if not find(init.enabled):
        return Check(name, False, f"{service} is not enabled in {init.name}", enable)
    return Check(name, True, f"{service} is enabled in {init.name}")


def _find(root: Path, pattern: str) -> list[Path]:
    """Links count as they are: an absolute one would be followed out of the root."""
    return [Path(path) for path in glob.glob(f"{glob.escape(str(root))}/{pattern}")]
