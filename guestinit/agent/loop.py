"""The one pass behind `boot`, `run`, `refresh` and `plan`: gather, plan, apply.

Nothing here waits more than a moment. Lookups, probes and actions run in the background, and each
result that arrives leads to a new plan.
"""

import math
import select
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Optional, Union

from guestinit.addresses import floating
from guestinit.addresses.floating import Floating
from guestinit.addresses.reconciler import Outcome
from guestinit.brands.base import Brand
from guestinit.config import Config
from guestinit.errors import GuestinitError
from guestinit.model import (
    PIN,
    RESCUED,
    Candidate,
    Candidates,
    Check,
    Identity,
    Mount,
    MountTable,
    Question,
    Rescue,
    Volume,
    Wanted,
)
from guestinit.plan import Action, Decision, Observed, Plan, actions, forward, others, plan
from guestinit.plan.data import Means, Notes, Remount
from guestinit.plan.facts import where
from guestinit.plan.move import Stage, has_lead
from guestinit.runtime import child
from guestinit.runtime.backoff import next_beat
from guestinit.runtime.jobs import Jobs, Waker
from guestinit.runtime.store import Store
from guestinit.sources.gather import Caller, Sources
from guestinit.status import attempts
from guestinit.status.events import Events
from guestinit.status.journal import Journal
from guestinit.status.outages import Outages
from guestinit.volumes.apply import Done, Performer
from guestinit.volumes.claims import Claims
from guestinit.volumes.dispatcher import Dispatcher
from guestinit.volumes.fencer import Fencer
from guestinit.volumes.forwarder import Forwarder
from guestinit.volumes.identities import Identities
from guestinit.volumes.names import Names
from guestinit.volumes.prober import IDLE_PROBE, Prober
from guestinit.volumes.scribe import Scribe
from guestinit.volumes.upkeep import Upkeep
from guestinit.volumes.users import Users
from guestinit.volumes.vacancies import Vacancies
from guestinit.volumes.wanted import complete

_CHANGING = ("action", "mountpoint", "chore", "addresses", "forward")  # kinds of job
_MOVE_POLL, _LOCK_POLL, _LONGEST_REST = 1, 2, 300  # seconds
_RIGHT_OF_WAY = 1  # second


class Agent:
    def __init__(self, config: Config, brand: Brand, caller: Caller) -> None:
        self.config, self.brand, self._caller = config, brand, caller
        self._stays = caller is not Caller.RESCUE  # to mind the mounts, or for a daemon that will
        self.waker = Waker()
        self.jobs = jobs = Jobs(self.waker.wake)
        self.machine = machine = brand.machine()
        self.events = events = Events(config.state_dir, machine.identity, logged=self._stays)
        self.sources = self._open_sources()
        self.claims, self.identities = Claims(config, machine), Identities(config, machine)
        self.names = Names(config, machine)
        self.journal = Journal(Store(config.run_dir, machine.boot), events)
        self.outages = Outages(events.add, self.journal.waited)
        self.fencer = Fencer(brand, jobs)
        self.prober = Prober(brand, self.identities, jobs, self._reconnected, self.fencer.vouch_for)
        self.scribe = Scribe(brand, self.identities, jobs)
        self.remounts: dict[str, Remount] = {}  # asked for and not yet done
        self.rescues: dict[str, Rescue] = {}  # by the address to be left
        performer = Performer(brand, self.claims, self.prober.ask_now, self.remounts)
        self.dispatcher = Dispatcher(performer, jobs, self._action_ended)
        self.upkeep = Upkeep(brand, self.identities, jobs, caller in (Caller.DAEMON, Caller.RESCUE))
        self.users = Users(brand, jobs)
        self.vacancies = Vacancies(brand, self.identities, self.claims, jobs)
        self.forwarder = Forwarder(brand, jobs, self._forwarded)
        self.floating = Floating(config, brand.address_backend, events.add, jobs)
        self.wanted, self.observed, self.plan = Wanted(), Observed(MountTable()), Plan()
        self._network = brand.subscribe_to_network()
        self._table = MountTable()
        self._also_asked: Sequence[Question] = ()
        self._listed: Optional[Wanted] = None  # `wanted` as the sources gave it
        self._observe_due = self._rest_until = 0.0
        # A table that was read before the latest action or request must not be acted on.
        self._changes, self._changes_seen = 1, 0
        self._tick_due = self._counters_due = 0.0
        self._house_due = math.inf
        self._looked_up: frozenset[str] = frozenset()

    def step(self, act: bool = True) -> bool:
        """Takes in what has arrived, and starts what is due. True if there is news to publish."""
        self.upkeep.is_allowed = act
        changed = self.jobs.collect() | self._poll_sources()
        changed |= act and time.monotonic() >= self.journal.next_due()
        changed |= self.prober.suspects().keys() != self.observed.doubted
        self._observe()
        if not self.is_current():
            return False
        if changed:
            self._replan(act)
            if self._poll_sources():  # new trouble is acted on at once
                self._replan(act)
        if act:
            for decision in self.dispatcher.start(self.plan.decisions):
                if decision.volume and decision.action:
                    self.identities.expect(decision.volume, decision.action)
                    changed = True
            self.fencer.keep(self.plan.fences, moves := self.dispatcher.moves())
            if self._stays:
                self.vacancies.watch(self._table.vacancies, self.plan.questions)
            if moves:  # if one hangs, its new address must be watched, and may need a fence
                self._observe_due = min(self._observe_due, time.monotonic() + _MOVE_POLL)
        minds_all = act and self._stays
        self.floating.start(floating.inputs(self.sources, self._table), minds_all)
        if minds_all:
            self.forwarder.keep()
        self.prober.ask(act)
        if act:
            self.scribe.start()
            self.upkeep.retry(self.prober.is_proven, self.dispatcher.running)
        return self._take_stock(changed) if act else changed

    def _take_stock(self, changed: bool) -> bool:
        """Files, events and the status wait for a proof or a switch, which they would slow."""
        now = time.monotonic()
        if changed:
            self.events.hold()
            if self._stays:
                self.journal.follow(self.decisions(), self.fencer.closed)
            stages = map(self.dispatcher.stage, self.plan.decisions)
            is_urgent = any(stage in (Stage.PROVING, Stage.SWITCHING) for stage in stages)
            self._house_due = min(self._house_due, now + (_RIGHT_OF_WAY if is_urgent else 0))
        if now < self._house_due:
            return False
        self._house_due = math.inf
        self.events.flush()
        self._keep_house()
        return True

    def next_due(self) -> float:
        """When `step` will have something to start, if nothing arrives before."""
        due = [self.prober.next_due(), self.dispatcher.next_due(), self.floating.next_due()]
        if self.upkeep.is_allowed:
            due += [self.journal.next_due(), self.scribe.next_due(), self._house_due]
            due += [self.vacancies.next_due(), self.upkeep.next_due()]
            due += [self.forwarder.next_due()] if self._caller is not Caller.RESCUE else []
        observe = math.inf if self.jobs.running("observe") else self._observe_due
        return min(observe, self.sources.next_due(), *(due if self.is_current() else ()))

    def wait(self, until: float, readers: Iterable[int] = ()) -> None:
        """Sleeps until there is something for `step` to do, or one of `readers` is readable."""
        until = min(until, self.next_due(), time.monotonic() + IDLE_PROBE)
        kernel = {} if self.jobs.running("observe") else self.brand.wakeups()  # which it clears
        connections = self.prober.idle_connections() if self.is_current() else {}
        network = [self._network.fileno()] if self._network else []
        poller = select.poll()
        for descriptor in (self.waker.reader.fileno(), *kernel, *connections, *network, *readers):
            poller.register(descriptor, kernel.get(descriptor, select.POLLIN))
        while True:
            tick = self._tick_due if self.brand.insight.stalls and self._table.nfs else math.inf
            ready = dict(poller.poll(max(min(until, tick) - time.monotonic(), 0) * 1000))
            now = time.monotonic()
            if (now >= tick and self._notice_stalls(now)) or ready or now >= until:
                break
        self.waker.drain()
        if hung_up := {connections[descriptor] for descriptor in ready.keys() & connections.keys()}:
            self.prober.hurry(lambda question: question.address in hung_up)
        if ready.keys() & kernel.keys():
            self._observe_due = 0
        if self._network and network[0] in ready and self._network.has_news():
            self.sources.network_changed()
            self.prober.hurry_after_network_change()
            self.floating.network_changed()
            self.upkeep.tidy_again()
            self._observe_due = 0

    def refresh(self) -> float:
        """Looks at everything again. Returns the time to give to `is_settled`."""
        self.sources.demand()
        self.prober.hurry()
        self.dispatcher.retry_now()
        self.floating.hurry()
        self.forwarder.hurry()
        self.look_again()
        return time.monotonic()

    def look_again(self) -> None:
        self._changes, self._observe_due = self._changes + 1, 0

    def is_current(self) -> bool:
        return self._changes_seen == self._changes

    def ask_for_remount(self, name: str, request: Remount) -> None:
        self.remounts[name] = request
        self.dispatcher.retry_now()
        self.look_again()

    def ask_for_rescue(self, address: str, request: Optional[Rescue]) -> None:
        """None withdraws it."""
        self.rescues.pop(address, None)
        if request:
            self.rescues[address] = request
        self.look_again()

    def also_ask(self, questions: Sequence[Question]) -> None:
        """Has these probed along with the plan's own."""
        if questions != self._also_asked:
            self._also_asked = questions
            self.look_again()

    def reconfigure(self, config: Config) -> None:
        old = self.config
        self.config = self.brand.config = self.floating.addresses.config = config
        if config._replace(paused=old.paused, addresses=old.addresses) != old:
            self.sources = self._open_sources()
        self.floating.hurry()
        self.look_again()

    def is_working(self) -> bool:
        return any(map(self.jobs.running, _CHANGING)) or not self.is_current()

    def is_informed(self, since: float) -> bool:
        """Whether the kernel, the sources and the servers have all been heard since then."""
        is_asking = self.sources.busy() or self.jobs.running("users")
        return self.is_current() and not is_asking and self.prober.is_answered(since)

    def is_settled(self, since: float) -> bool:
        """Whether what followed from that has been done, too."""
        is_busy = self.is_working() or self.floating.is_behind(since) or self._house_due < math.inf
        return self.is_informed(since) and not is_busy

    def decisions(self) -> list[Decision]:
        """As an operator should see them."""
        shown = [attempts.shown(self.dispatcher, decision) for decision in self.plan.decisions]
        if any(d.state == "waiting" for d in shown) and (lack := self.brand.lack()):
            return [
                d.blocked("cannot mount", lack=lack) if d.state == "waiting" else d for d in shown
            ]
        return shown

    def cannot_follow(self, decision: Decision) -> Optional[Check]:
        """A warning, for a volume that is well and whose move no source would tell of."""
        volume, mount = decision.volume, decision.mount
        if not (volume and mount) or decision.trouble or decision.action or decision.unprotected:
            return None
        if (lack := self.sources.cannot_follow(volume, mount.address)) is None:
            return None
        detail = f"no source that is kept up to date gives {mount.address}: {lack[0]}"
        return Check(f"following {volume.name}", True, detail, lack[1], warning=True)

    def preview_addresses(self) -> Outcome:
        return self.floating.addresses.preview(*floating.inputs(self.sources, self._table))

    def close(self) -> None:
        self.remounts.clear()
        self.prober.close()
        self.let_go()

    def let_go(self) -> None:
        """Saves the receipts, and lifts the holds of the moves that an exit cuts short."""
        self.scribe.close()
        self.events.flush()
        if self.upkeep.is_allowed:
            self.identities.save()
            with suppress(GuestinitError):  # then they lapse
                self.brand.let_go()

    def _open_sources(self) -> Sources:
        guest = (self.config, self.machine, self.brand.transport())
        return Sources(*guest, self._caller, self.jobs, floating.check_list)

    def _observe(self) -> None:
        """In a job, since a brand may have to run a program."""

        def finish(changes: int, is_routine: bool, outcome: "Future[MountTable]") -> bool:
            table = outcome.result()
            self.fencer.renew()
            self.forwarder.renew()
            child.reap()
            if is_routine and table == self._table and self._is_at_rest():
                return False
            self._table, self._listed, self._changes_seen = table, None, changes
            self._rest_until = time.monotonic() + _LONGEST_REST
            return True

        now = time.monotonic()
        if now >= self._observe_due and not self.jobs.running("observe"):
            # In step with the probes, and less often where the kernel tells us of most changes.
            period = IDLE_PROBE * (3 if self.brand.wakeups() else 1)
            noted = partial(finish, self._changes, self._observe_due > 0 and period > IDLE_PROBE)
            self._observe_due = next_beat(now, period)
            self._poll_as_planned()
            self.jobs.start("observe", None, self.brand.survey, noted)

    def _poll_as_planned(self) -> None:
        """At each look as well as each plan, since a look that finds nothing leads to no plan."""
        if any(fence.is_closed for fence in self.plan.fences):  # each look renews them
            self._observe_due = min(self._observe_due, time.monotonic() + IDLE_PROBE)
        # The kernel tells neither of a lock's release nor of a detached mount's end.
        if any(d.locks.awaited or (d.mount and d.mount.is_detached) for d in self.plan.decisions):
            self._observe_due = min(self._observe_due, time.monotonic() + _LOCK_POLL)

    def _is_at_rest(self) -> bool:
        """Then a look that finds nothing new needs no plan, which is dear with many mounts."""
        is_well = (
            d.state == "mounted" and not (d.action or d.pending) for d in self.plan.decisions
        )
        may_rest = time.monotonic() < self._rest_until and not self.upkeep.errors
        return self.is_current() and may_rest and all(is_well)

    def _poll_sources(self) -> bool:
        """Asks for no other address while one is being checked or moved to."""
        trouble, doubted = self.outages.trouble, self.prober.suspects()
        needy, doubts = dict(trouble), dict(self.forwarder.needy)
        for decision in self.plan.decisions if trouble or doubted else ():
            if has_lead(self.dispatcher.stage(decision)):
                needy.pop(decision.name, None)
            elif decision.mount and decision.mount.address in doubted:
                doubts[decision.name] = doubted[decision.mount.address]
        changed = self.sources.poll(needy, doubts)
        before, is_asking = self._looked_up, trouble and self.sources.busy()
        self._looked_up = frozenset(trouble.keys() & before if is_asking else trouble)
        return changed or self._looked_up != before

    def _replan(self, act: bool) -> None:
        listed, before = self.sources.wanted(), (self.wanted, self.observed)
        lookups = forward.lookups(self.config.follow.forward)
        has_news = self.names.learn(self.config.follow, self._table, self.sources.candidates)
        if has_news or listed is not self._listed:
            self._listed, config = listed, self.names.added_to(self.config)
            self.wanted = complete(config, self.brand, listed, self._table, self.claims)
            followed = (volume for volume in self.wanted.volumes if volume.is_followed)
            self.sources.follow((*followed, *lookups, *self.names.sought))
            if self._caller is Caller.RESCUE:
                self.wanted = Wanted(complete=False)
            if rescued := self._rescued():
                by_path = self.claims.by_path
                self.wanted = others.with_rescued(self.wanted, self._table, by_path, rescued)
            self.identities.hand_down(self.wanted.volumes, self._table.nfs)
        volumes, claims = self.wanted.volumes, self.claims
        brand, noted = self.brand, self.identities.noted()
        self.observed = Observed(
            self._table,
            self._candidates(volumes),
            dict(self.prober.findings),
            Notes(claims.by_path, claims.aliases, claims.stopped, noted, claims.replaced),
            Means(brand.versions, brand.firewall is not None, self.users.relaying, brand.can_heal),
            paused=self.config.paused,
            remounts=dict(self.remounts),
            looked_up=self._looked_up,
            unpinned=self._candidates(v.unpinned() for v in volumes if v.origin == PIN),
            in_upkeep=frozenset(map(str, self.jobs.running("mountpoint"))),
            busy=dict(self.users.busy),
            doubted=frozenset(self.prober.suspects()),
            leaving=self.floating.outcome.leaving,
            reoccupied=self.vacancies.reoccupied(),
            rescues={at: each for at, each in self.rescues.items() if each.devices},
        )
        if (self.wanted, self.observed) != before:
            self.plan = plan(self.wanted, self.observed)
        lines = [forward.Line(v.name, v.host, self.sources.candidates(v)) for v in lookups]
        self.forwarder.follow(lines, self._table)
        self.prober.pursue([*self.plan.questions, *self._also_asked])
        self._poll_as_planned()
        # A mount that a worker is changing is neither in trouble nor out of it.
        running = self.dispatcher.running
        steady = [
            d._replace(trouble=None) if d.mountpoint in running else d for d in self.plan.decisions
        ]
        self.users.follow(steady, act)
        for mount in self.outages.follow(steady, self.prober.silent_since, record=act):
            self.upkeep.tidy_again()  # a relay that was made ready is not needed
            if self.prober.is_proven(mount):  # never hurry the kernel to a stranger
                self.fencer.reconnect(mount)

    def _candidates(self, volumes: Iterable[Volume]) -> dict[str, Candidates]:
        unwell = self.prober.unwell()
        in_outage = {d.name for d in self.plan.decisions if d.mount and d.mount.address in unwell}
        in_outage.update(self.outages.trouble)
        rescued = self._rescued()
        given = {m.mountpoint: rescued[m.device] for m in self._table.nfs if m.device in rescued}
        return {
            v.name: given[v.mountpoint]
            if v.origin == RESCUED
            else self.identities.freshen(v, self.sources.candidates(v, v.name in in_outage))
            for v in volumes
        }

    def _rescued(self) -> dict[str, Candidates]:
        """By device."""
        return {
            device: Candidates(tuple(Candidate(address, RESCUED) for address in each.addresses))
            for each in self.rescues.values()
            for device in each.devices
        }

    def _keep_house(self) -> None:
        if self._rescued() and not (self._stays or self._table.locked):
            return  # it has tidied once, and a move leaves the kernel in order
        running = self.dispatcher.running
        self.upkeep.start(self.wanted, self._table, self.plan.decisions, running)
        for decision in self.plan.decisions:
            volume, mount = decision.volume, decision.mount
            if volume and volume.is_followed:
                continue
            if volume and volume.mountpoint in running:
                self.identities.directories.setdefault(volume.mountpoint, False)
            elif volume and mount:
                self.identities.settle(volume, mount)
                self.claims.confirm(volume.name, mount)
                if decision.alias:
                    self.claims.set_alias(mount.mountpoint, decision.alias)
        self.claims.keep_only(self._table.nfs, running)
        if self.wanted.complete:
            self.identities.keep_only({decision.name for decision in self.plan.decisions})
        self.identities.keep_mounted(self._table.nfs)
        self.identities.save()
        self.names.save()
        findings = {q: self.prober.findings.get(q) for q in self.plan.questions}
        self.scribe.follow(findings if self._stays else {}, self._table.nfs)

    def _notice_stalls(self, now: float) -> bool:
        stalls, stalled = self.brand.insight.stalls, set[str]()
        assert stalls
        tallies = stalls.tallies
        if now >= self._counters_due:
            began = time.thread_time()
            if stalled := stalls.look():
                self.prober.hurry_the_stalled(stalled)
            # The counters of hundreds of mounts take long to read, and get a twentieth of a core.
            self._counters_due = now + min(20 * (time.thread_time() - began), 1)
        if unheard := stalls.unheard(self._table.nfs):
            # A move that is held up, as by a lock, must not be set off by a few lost packets.
            held = {d.mount.address for d in self.plan.decisions if d.mount and d.pending}
            self.prober.doubt(unheard - held)
        self._tick_due = now + stalls.interval()
        return bool(stalled or unheard) or stalls.tallies != tallies

    def _forwarded(self, kind: str, address: str, why: str) -> None:
        self.events.add(kind, address, why)
        self.look_again()

    def _reconnected(self, question: Question, notes: Identity) -> None:
        if question.mount:
            self._adopt(question.mount, question.address)
            root = notes.root.handle if notes.root else b""  # version 4.0 may have none
            name = question.name or where(question.mount)
            told = partial(self.outages.reclaiming, name, question.address)
            self.upkeep.reclaim_locks(question.mount, root, told, self.look_again)

    def _adopt(self, mount: Mount, address: str) -> None:
        """A server with no signs must prove itself on each connection. Once the mount writes there
        it could fail that for a clock that was set back, so its receipts are taken anew."""
        if not self.identities.has_signs(mount, address):
            self.identities.unsettle(mount)
            self.scribe.forget(mount.device)

    def _action_ended(self, decision: Decision, action: Action, done: Optional[Done]) -> None:
        self.look_again()
        if isinstance(action, actions.MOUNTING):
            self._mounting_ended(decision, action, done)
        if done is None:
            return self.prober.hurry(lambda question: question.name == decision.name)
        self.prober.forget(decision.name)
        for mount in action.mounts if action.kind == "move" else ():
            self._adopt(mount, action.address)
        return self.outages.acted(decision, action, self.plan.decisions)

    def _mounting_ended(
        self,
        decision: Decision,
        action: Union[actions.Mount, actions.Remount],
        done: Optional[Done],
    ) -> None:
        if action.asked:
            self.remounts.pop(decision.name, None)
        if action.renews if done else action.replaces:  # it is the present volume after all
            self.identities.forget_former(decision.name)
        if done is None:
            has_relay = action.kind == "remount" and action.spares_hooks
            if has_relay and self.dispatcher.was_in_use(decision.mountpoint):
                self.users.refused(decision.mountpoint)
            return
        if action.kind == "remount":
            self.scribe.forget(action.mount.device)
        if action.replaces or action.renews:
            self.identities.forget_receipts(decision.name)
        if decision.volume and done.identity:
            self.identities.learn_new_mount(decision.volume, action.address, done.identity)
        if done.made_directory:
            self.identities.directories[decision.mountpoint] = True
