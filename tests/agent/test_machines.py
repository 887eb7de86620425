"""The two state machines, under any event at any time and a kill at any step.

Unlike in `test_faults.py`, things happen while answers and actions are on their way. So an address
can change hands between a proof and its move, which no agent can help.
"""

import random
from types import SimpleNamespace

import pytest

from guestinit.errors import GuestinitError, HungError
from guestinit.model import Verdict
from guestinit.nfs.server import Server
from tests.agent.world import Kernel, Killed

VOLUMES = {"a": (0, "/data", 1), "b": (0, "/more", 2), "c": (1, "/data", 3)}
FRESH_FOR = 2.001  # seconds


class Story:
    def __init__(self, guest, seed, patch):
        self.guest, self.random = guest, random.Random(seed)
        self.addresses = (f"192.0.2.{host}" for host in range(1, 255))
        self.left, self.proofs, self.moves = [], {}, 0
        first = [next(self.addresses), next(self.addresses)]
        for name, (home, export, number) in VOLUMES.items():
            guest.serve(name, first[home], export, number)
            guest.want(name, first[home], export)
        self.homes = [guest.servers[address] for address in first]
        self.watch(patch)
        guest.run()
        guest.pick, guest.fault = self.any_job, self.fault

    def watch(self, patch):
        """Notes each proof, and checks each move against those of the agent that makes it."""
        guest, answer, move = self.guest, Server.answer, Kernel.move

        def noted(server, question, known, timeout):
            finding = answer(server, question, known, timeout)
            if question.mount and finding.verdict is Verdict.SAME:
                self.proofs[guest.agent, question.mount.device, question.address] = guest.now
            return finding

        def checked(kernel, moves):
            unproven = [
                f"{mounted.path} was moved to {each.address} with no fresh proof"
                for each in moves
                for mounted in guest.mounts
                if mounted.client.first == each.mounts[0].first_address
                if guest.now
                > self.proofs.get((guest.agent, mounted.device, each.address), 0) + FRESH_FOR
            ]
            before, self.moves = [*guest.harm], self.moves + 1
            try:
                move(kernel, moves)
            finally:  # in place of the world's own check, which knows what no proof could
                guest.harm[:] = before + unproven

        patch.setattr(Server, "answer", noted)
        patch.setattr(Kernel, "move", checked)

    def any_job(self, jobs):
        jobs.rotate(self.random.randrange(len(jobs)))
        return jobs.pop()

    def fault(self, step):
        if self.random.random() < 0.1:
            raise self.random.choice([GuestinitError, HungError, Killed])(f"at {step}")

    def a_server_moves(self):
        home = self.random.choice(self.homes)
        self.unplug(home)
        self.announce(home)

    def a_move_is_planned(self):
        self.announce(self.random.choice(self.homes))

    def another_node_is_announced(self):
        self.announce(dict(self.random.choice(self.homes)))

    def a_server_dies(self):
        self.unplug(self.random.choice(self.homes))

    def somebody_takes_an_old_address(self):
        if self.left:
            address, home = self.left.pop(self.random.randrange(len(self.left)))
            if self.random.random() < 0.5:
                self.guest.servers[address] = home
            else:
                self.guest.servers[address] = {}
                self.guest.serve("stranger", address, number=9)

    def the_servers_come_back(self):
        for mounted in self.guest.mounts:
            home = self.homes[VOLUMES[mounted.disk.name][0]]
            if self.guest.servers.get(mounted.client.address) != home:
                self.guest.servers[mounted.client.address] = home

    def a_stand_by_is_listed(self):
        name = self.random.choice([*VOLUMES])
        self.guest.stand_bys[name] = address = next(self.addresses)
        self.guest.servers[address] = dict(self.homes[VOLUMES[name][0]])

    def a_call_is_missed(self):
        if agent := self.guest.agent:
            unheard = {self.random.choice(self.guest.mounts).client.address}
            stalls = SimpleNamespace(look=set, unheard=lambda _: unheard, tallies={})
            agent.brand.stalls, stalls.interval = stalls, lambda: 0.25
            agent._notice_stalls(self.guest.now)

    def a_lock_comes_or_goes(self):
        device = self.random.choice(self.guest.mounts).device
        if not self.guest.locked.pop(device, None):
            self.guest.locked[device] = "a lock is held by app (7)"

    def a_change_is_sent_or_answered(self):
        self.guest.is_owed_a_change = not self.guest.is_owed_a_change

    def the_sources_fail_or_recover(self):
        self.guest.sources_fail = not self.guest.sources_fail

    def somebody_refreshes(self):
        if self.guest.agent:
            self.guest.agent.refresh()

    def the_network_changes(self):
        if self.guest.agent:
            self.guest.agent.prober.hurry_after_network_change()

    def unplug(self, home):
        gone = [address for address, server in self.guest.servers.items() if server == home]
        self.left += [(address, self.guest.servers.pop(address)) for address in gone]

    def announce(self, server):
        address = next(self.addresses)
        self.guest.servers[address] = server
        self.guest.names |= {disk.name: address for disk in server.values()}

    def tell(self, chapters):
        events = [self.a_server_moves, self.a_call_is_missed] * 3
        events += [self.a_move_is_planned, self.another_node_is_announced, self.a_server_dies]
        events += [self.somebody_takes_an_old_address, self.a_stand_by_is_listed]
        events += [self.a_lock_comes_or_goes, self.a_change_is_sent_or_answered]
        events += [self.the_sources_fail_or_recover, self.somebody_refreshes]
        events += [self.the_network_changes, self.the_servers_come_back, self.guest.kill]
        for _ in range(chapters):
            self.random.choice(events)()
            for _ in range(self.random.randrange(8)):
                self.guest.turn()
            if self.random.random() < 0.4:
                self.guest.run(self.random.choice([0, 0.4, 3]))

    def calm_down(self):
        guest = self.guest
        guest.fault, guest.sources_fail, guest.is_owed_a_change = lambda _: None, False, False
        guest.run(31)


@pytest.mark.parametrize("seed", range(30))
def test_moves_are_proven_fences_are_lifted_and_it_converges(guest, seed, monkeypatch):
    story = Story(guest, seed, monkeypatch)
    story.tell(30)
    story.calm_down()

    served = {
        mounted.client.address
        for mounted in guest.mounts
        if guest.serves(mounted.client.address, mounted.export) is mounted.disk
    }
    assert guest.fenced == {mounted.client.address for mounted in guest.mounts} - served

    story.the_servers_come_back()
    guest.run(16)
    assert guest.fenced == set()

    guest.locked.clear()
    guest.stand_bys.clear()
    for home in story.homes:
        story.announce(home)
    guest.run(40)
    assert {m.disk.name: m.client.address for m in guest.mounts} == guest.names
    assert (guest.harm, guest.fenced, guest.status()["health"]) == ([], set(), "ok")
    assert story.moves and guest.run() == []
