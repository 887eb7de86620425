"""Any step of any action may fail, and the agent may be killed anywhere.

Meanwhile servers move and die, strangers take their addresses, and people mount things. `world.py`
notes any harm. Once the faults stop, every volume must end up where it belongs.
"""

import random

import pytest

from guestinit.errors import GuestinitError, HungError
from guestinit.model import Hooks
from tests.agent.world import Killed

ADDRESSES = [f"192.0.2.{host}" for host in range(1, 7)]
# Two share a server, and so its connection. Three look alike.
VOLUMES = {"a": (0, "/data", 1), "b": (0, "/more", 2), "c": (1, "/data", 1), "d": (2, "/data", 1)}


class Story:
    def __init__(self, guest, seed):
        self.guest, self.random = guest, random.Random(seed)
        guest.moves_live = self.random.random() < 0.5
        guest.pick = self.any_job
        for name, (home, export, number) in VOLUMES.items():
            guest.serve(name, ADDRESSES[home], export, number)
            path = guest.path(name)
            hooks = Hooks(("stop", path), ("start", path)) if name in "ac" else None
            guest.want(name, ADDRESSES[home], export, hooks=hooks)
        self.homes = [guest.servers[address] for address in ADDRESSES[:3]]
        self.entries = dict(guest.volumes)
        self.foreign = []
        guest.run()
        guest.fault = self.fault

    def any_job(self, jobs):
        jobs.rotate(self.random.randrange(len(jobs)))
        return jobs.pop()

    def fault(self, step):
        if self.random.random() < 0.15:
            raise self.random.choice([GuestinitError, HungError, OSError, Killed])(f"at {step}")

    def free_address(self, taker=None):
        """No source names it for another's volume. That would be believed, were the volume new."""
        its_own = {disk.name for disk in (taker or {}).values()}
        named = {address for name, address in self.guest.names.items() if name not in its_own}
        free = [a for a in ADDRESSES if a not in self.guest.servers and a not in named]
        return self.random.choice(free or [None])

    # What happens. The agent has no unspent answers at these moments: no agent can win the race
    # between a proof and its move.

    def a_server_moves(self):
        home = self.random.choice(self.homes)
        if address := self.free_address(home):
            if self.random.random() < 0.7:
                self.unplug(home)
            self.announce(home, address)

    def a_server_dies(self):
        self.unplug(self.random.choice(list(self.guest.servers.values()) or [None]))

    def a_stranger_takes_an_address(self):
        if address := self.free_address():
            self.guest.serve("stranger", address)

    def a_process_comes_or_goes(self):
        if mounted := self.guest.top(self.guest.path(self.random.choice("abcd"))):
            mounted.busy = not mounted.busy

    def the_list_changes(self):
        name = self.random.choice("abcd")
        if not self.guest.volumes.pop(name, None):
            self.guest.volumes[name] = self.entries[name]

    def the_sources_fail_or_recover(self):
        self.guest.sources_fail = not self.guest.sources_fail

    def somebody_stacks_a_file_system(self):
        self.foreign.append(self.guest.attach(self.guest.path(self.random.choice("abcd"))))

    def somebody_takes_theirs_away(self):
        if self.foreign:
            self.guest.mounts.remove(self.foreign.pop())

    def unplug(self, server):
        self.guest.servers = {a: s for a, s in self.guest.servers.items() if s is not server}

    def announce(self, home, address):
        self.guest.servers[address] = home
        self.guest.names |= {disk.name: address for disk in home.values()}

    def tell(self, chapters):
        events = [self.a_server_moves] * 4 + [self.a_stranger_takes_an_address] * 2
        events += [self.a_server_dies, self.a_process_comes_or_goes, self.the_list_changes]
        events += [self.the_sources_fail_or_recover, self.somebody_takes_theirs_away]
        events += [self.somebody_stacks_a_file_system]
        for _ in range(chapters):
            self.guest.kill()
            for event in self.random.choices(events, k=2):
                event()
            for _ in range(self.random.randrange(30)):
                self.guest.turn()
            self.guest.run(self.random.choice([0, 0, 3, 12]))
            assert all(mounted in self.guest.mounts for mounted in self.foreign)

    def end_well(self):
        guest = self.guest
        guest.fault, guest.sources_fail, guest.servers = lambda _: None, False, {}
        while self.foreign:
            self.somebody_takes_theirs_away()
        for mounted in guest.mounts:
            mounted.busy = False
        for number, home in enumerate(self.homes):
            self.announce(home, f"198.51.100.{number}")
        guest.run(90)


@pytest.mark.parametrize("seed", range(60))
def test_it_does_no_harm_and_converges(guest, seed):
    story = Story(guest, seed)
    story.tell(8)
    story.end_well()

    assert guest.harm == []
    found = [(m.disk.name, m.path, m.client.address) for m in guest.mounts]
    assert sorted(found) == sorted((n, guest.path(n), guest.names[n]) for n in guest.volumes)
    assert (guest.status()["health"], guest.agent.claims.stopped & {*guest.volumes}) == (
        "ok",
        set(),
    )
    assert guest.run() == []
