"""Carries each line of `[follow.names]` over to the addresses that its name goes on to have."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from guestinit.config import Config, FollowSettings
from guestinit.model import FOLLOWED, Candidates, Machine, MountTable, Volume
from guestinit.plan import others
from guestinit.runtime.store import Store

_FILE = "followed.json"


class _Stored(NamedTuple):
    names: Mapping[str, str]  # by the address that a mount was made with


class Names:
    """A note lasts as long as a mount of its address, since by then the name may give another."""

    def __init__(self, config: Config, machine: Machine) -> None:
        self.sought: tuple[Volume, ...] = ()  # to be looked up, while a mount has no name
        self._store = Store(config.run_dir, machine.boot)
        (self._learnt,) = self._store.read(_FILE, _Stored) or _Stored({})

    def added_to(self, config: Config) -> Config:
        names = {**self._learnt, **config.follow.names}
        return config._replace(follow=config.follow._replace(names=names))

    def learn(
        self, settings: FollowSettings, table: MountTable, look_up: Callable[[Volume], Candidates]
    ) -> bool:
        """True if there is news."""
        before = self._learnt, self.sought
        hosts = sorted({*settings.names.values()}) if settings.enabled else []
        seen = (mount for mount in table.nfs if hosts and mount.mountpoint)
        mounts = (mount for mount in seen if not others.name_behind(mount, settings, table))
        volumes = [Volume(f"({host})", host, "", "", origin=FOLLOWED) for host in hosts]
        given = {c.address: v.host for v in volumes for c in look_up(v).found if c.live}
        kept = {address: host for address, host in self._learnt.items() if host in hosts}
        found = {at: kept.get(at) or given.get(at) for at in map(others.made_with, mounts)}
        self._learnt = {address: host for address, host in found.items() if host}
        self.sought = () if all(found.values()) else tuple(volumes)
        return (self._learnt, self.sought) != before

    def save(self) -> None:
        self._store.write(_FILE, _Stored(self._learnt))
