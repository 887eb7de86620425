"""The planner against a model of the Linux NFS client, with a crash possible between any two steps.

The model keeps the traps of the real one: mounts of one address share a client, a move takes
them all along, and a moved client stays filed under its first address.
"""

import itertools
from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from guestinit.model import (
    Candidate,
    Candidates,
    Finding,
    Mount,
    MountTable,
    Offer,
    Route,
    Verdict,
    Volume,
    Wanted,
)
from guestinit.plan import Claim, Observed, plan
from guestinit.plan.data import Notes
from guestinit.status.sentences import words

ADDRESSES = [f"192.0.2.{host}" for host in range(1, 6)]
HOMES = {"a": 0, "b": 0, "c": 1, "d": 2}  # each volume's server
EXPORTS = {"a": "/one", "b": "/two", "c": "/one", "d": "/one"}
names, addresses = st.sampled_from(sorted(HOMES)), st.sampled_from(ADDRESSES)
servers = st.integers(0, 2)


@dataclass
class Client:
    first: str
    address: str
    torn: bool = False


@dataclass
class Mounted:
    client: Client
    export: str
    contents: object  # which volume it really is
    device: str
    ours: bool
    busy: bool = False


class Guest(RuleBasedStateMachine):
    @initialize(live_moves=st.booleans())
    def boot(self, live_moves):
        self.live_moves = live_moves
        self.server_at = dict(zip(ADDRESSES, range(3)))
        self.contents = {(server, EXPORTS[name]): name for name, server in HOMES.items()}
        self.listed = {name: ADDRESSES[server] for name, server in HOMES.items()}
        self.sources_fail = False
        self.mounts, self.claims = {}, {}
        self.serial = itertools.count()
        self.steps = iter(())
        self.foreign = set()

    # The world

    @rule(server=servers, address=addresses, keeps_old=st.booleans(), announced=st.booleans())
    def a_server_moves(self, server, address, keeps_old, announced):
        self.crash(False)  # else this is the race between proof and move that no agent can win
        if not keeps_old:
            self.a_server_dies(server)
        self.server_at[address] = server
        if announced:
            self.listed |= {name: address for name in self.listed if HOMES[name] == server}

    @rule(server=servers)
    def a_server_dies(self, server):
        self.crash(False)
        self.server_at = {at: other for at, other in self.server_at.items() if other != server}

    @rule(name=names)
    def a_volume_is_replaced(self, name):
        self.crash(False)
        self.contents[HOMES[name], EXPORTS[name]] = next(self.serial)

    @rule(name=names, address=st.none() | addresses)
    def the_owner_edits_the_list(self, name, address):
        self.crash(False)
        self.listed.pop(name, None)
        if address:
            self.listed[name] = address

    @rule(failing=st.booleans())
    def the_sources_fail_or_recover(self, failing):
        self.crash(False)
        self.sources_fail = failing

    @rule(name=names, busy=st.booleans())
    def a_process_comes_or_goes(self, name, busy):
        if mounted := self.mounts.get(f"/mnt/{name}"):
            mounted.busy = busy

    @rule(name=names, address=addresses)
    def an_administrator_mounts_something(self, name, address):
        self.crash(False)
        path = f"/srv/{name}"
        if path not in self.mounts and self.kernel_mount(path, address, EXPORTS[name], False):
            self.foreign.add(path)

    @rule(loses_files=st.booleans())
    def crash(self, loses_files):
        self.steps = iter(())
        if loses_files:
            self.claims = {}

    # The agent

    @rule(choice=st.integers(0, 3), unanswered=st.sets(addresses, max_size=2))
    def the_agent_takes_one_step(self, choice, unanswered):
        if next(self.steps, None) is None and (todo := self.actions(unanswered)):
            self.steps = self.perform(todo[choice % len(todo)])

    @rule()
    def the_agent_runs_until_it_is_quiet(self):
        self.crash(False)
        for _ in range(12):
            todo = [d for d in self.actions() if not self.is_held_up(d.action)]
            if not todo:
                return
            list(self.perform(todo[0]))
        raise AssertionError("it keeps changing things")

    def decisions(self, unanswered=()):
        listed = {} if self.sources_fail else self.listed
        volumes = [Volume(name, at, EXPORTS[name], f"/mnt/{name}") for name, at in listed.items()]
        wanted = Wanted(tuple(volumes), complete=not self.sources_fail)
        candidates = {name: Candidates((Candidate(at, "dns"),)) for name, at in listed.items()}
        findings = {}
        observed = Observed(self.table(), candidates, findings, Notes(self.claims))
        for _ in range(3):
            for question in plan(wanted, observed).questions:
                if question.address not in unanswered:
                    findings[question] = self.answer(question)
        return plan(wanted, observed).decisions

    def actions(self, unanswered=()):
        return [decision for decision in self.decisions(unanswered) if decision.action]

    def is_held_up(self, action):
        return action.kind in ("unmount", "remount") and self.mounts[action.mount.mountpoint].busy

    def perform(self, decision):
        action, path = decision.action, decision.mountpoint
        if action.kind == "move":
            client = self.mounts[path].client
            for mounted in self.mounts.values():
                if mounted.client is client:
                    assert self.serves(action.address, mounted.export) == mounted.contents
            client.torn = True
            yield "begun"
            client.address = action.address
            yield "rewritten"
            client.torn = False
            return
        if action.kind != "mount":
            old = self.mounts[path]
            assert not self.sources_fail
            if action.kind == "unmount":
                assert old.ours and decision.name not in self.listed
            else:
                assert self.serves(action.address, old.export) == old.contents
            if old.busy:
                return
            del self.mounts[path]
            yield "unmounted"
            self.claims.pop(path, None)
        if action.kind != "unmount":
            volume = decision.volume
            self.claims[path] = Claim(volume.name, volume.export, "rw", ())
            yield "claimed"
            assert path not in self.mounts
            assert self.kernel_mount(path, action.address, volume.export, ours=True)
            assert self.mounts[path].client.address == action.address, "it reached another server"

    # The kernel and the servers

    def serves(self, address, export):
        return self.contents.get((self.server_at.get(address), export))

    def kernel_mount(self, path, address, export, ours):
        clients = [m.client for m in self.mounts.values() if self.live_moves]
        client = next((c for c in clients if c.first == address), Client(address, address))
        contents = self.serves(client.address, export)
        if contents is not None:
            self.mounts[path] = Mounted(client, export, contents, str(next(self.serial)), ours)
        return contents is not None

    def table(self):
        def shown(path, mounted):
            client = mounted.client
            first = client.first if self.live_moves else ""
            where = (path, mounted.export, client.address, mounted.device)
            route = Route("repoint", first, condition="torn" if client.torn else "whole")
            return Mount(*where, first_address=first, route=route)

        return MountTable(tuple(itertools.starmap(shown, self.mounts.items())))

    def answer(self, question):
        if question.address not in self.server_at:
            return Finding(Verdict.SILENT, "silent")
        served = self.serves(question.address, question.export)
        if question.mount:
            is_same = served == self.mounts[question.mount.mountpoint].contents
            return Finding(Verdict.SAME) if is_same else Finding(Verdict.DIFFERENT, "another")
        if served is None:
            return Finding(Verdict.REFUSED, "no such export")
        return Finding(Verdict.UNPROVEN, offer=Offer(3))

    # What must hold

    @invariant()
    def nobody_elses_mount_goes(self):
        assert self.foreign <= self.mounts.keys()

    def teardown(self):
        """Once the faults end, each volume is where its source says, or says why not."""
        if not hasattr(self, "mounts"):
            return
        self.sources_fail = False
        self.server_at = {f"198.51.100.{server}": server for server in range(3)}
        self.listed = {name: f"198.51.100.{HOMES[name]}" for name in self.listed}
        for mounted in self.mounts.values():
            mounted.busy = False
        self.the_agent_runs_until_it_is_quiet()
        for decision in self.decisions():
            mounted, address = self.mounts[decision.mountpoint], self.listed[decision.name]
            if mounted.contents == self.serves(address, mounted.export):
                assert (decision.state, mounted.client.address) == ("mounted", address)
            else:
                assert decision.state == "blocked" and "guestinit remount" in words(decision).reason


TestGuest = Guest.TestCase
TestGuest.settings = settings(
    max_examples=300, stateful_step_count=40, derandomize=True, deadline=None
)
