"""Carries out actions. These calls block, so each runs on a worker."""

import logging
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple, Optional

from guestinit.brands.base import Brand
from guestinit.errors import BusyError, GuestinitError, HungError
from guestinit.model import (
    Finding,
    Identity,
    Mount,
    Move,
    Offer,
    Question,
    Renewal,
    Verdict,
    Volume,
    listed,
)
from guestinit.nfs.candidate import Knowledge
from guestinit.nfs.server import Server
from guestinit.plan import Action, actions
from guestinit.plan.data import Alias, Claim
from guestinit.plan.facts import export_question, filed_under, where
from guestinit.runtime import child
from guestinit.volumes import mountpoints
from guestinit.volumes.claims import Claims

log = logging.getLogger(__name__)

_TIMEOUT = 3
_HOOK_GRACE = 10  # seconds, of the 15 that init gives the daemon to stop


class DisruptedError(GuestinitError):
    """A remount failed after the stop hook ran, so trying again soon would bounce services."""


class Done(NamedTuple):
    identity: Optional[Identity] = None  # of a volume that has just been mounted
    made_directory: bool = False


def require_uncovered(mount: Mount) -> None:
    """An unmount names a path, so it would take whatever is on top."""
    if mount.covered_by:
        raise GuestinitError(
            f"another file system ({mount.covered_by}) is mounted on top of {mount.mountpoint}"
        )


def _alias(volume: Volume, address: str, mount: Mount, offer: Offer) -> Optional[Alias]:
    is_trunked = mount.version == 4 and mount.first_address and mount.address != address
    plain = Alias(volume.export, mount.device)
    alias = plain._replace(trunked_from=address) if is_trunked else plain
    alias = plain._replace(is_referred=True) if offer.is_referred else alias
    return alias if alias != plain or mount.export != volume.export else None


class Performer:
    def __init__(
        self,
        brand: Brand,
        claims: Claims,
        ask: Callable[[Sequence[Question]], Mapping[Question, Finding]],
        requested: Container[str] = (),  # the volumes for whose remount a command is still waiting
    ) -> None:
        self._ask = ask
        self._brand = brand
        self._claims = claims
        self._requested = requested

    def perform(self, batch: Sequence[Action], volume: Optional[Volume]) -> Done:
        """Several moves, or one action of any kind."""
        action = batch[0]
        if action.kind == "move":
            self._brand.move([self._move(each) for each in batch if each.kind == "move"])
        elif action.kind == "unlock":
            self._brand.locks.free(action.mount)
        elif action.kind == "unmount":
            self._unmount(action.mount, force=False)
            self._claims.set(action.mount.mountpoint, None)
        elif volume and action.kind == "start":
            self._start(volume)
        elif volume and action.kind == "remount":
            return self._remount(volume, action)
        elif volume and action.kind == "mount":
            return self._mount(volume, action.address, action.finding, ours=True)
        return Done()

    def _move(self, action: actions.Move) -> Move:
        def last_look() -> None:
            if action.needs_calm and self._brand.insight.has_unanswered_change(action.mounts):
                raise GuestinitError(
                    f"{action.mounts[0].address} may yet carry out a change of ours"
                )
            for finding in self._ask(action.proofs).values() if action.proofs else ():
                if finding.verdict is not Verdict.SAME:
                    raise GuestinitError(f"{action.address}: {finding.detail}")

        move = Move(action.mounts, action.address, action.planned, action.is_same_server)
        return move._replace(last_look=last_look) if action.proofs or action.needs_calm else move

    def _mount(self, volume: Volume, address: str, finding: Finding, ours: bool) -> Done:
        assert finding.offer
        path = volume.mountpoint
        table = self._brand.observe()
        if path in table.others or any(mount.mountpoint == path for mount in table.nfs):
            raise GuestinitError(f"something else has been mounted on {path}")
        if rivals := filed_under(table.nfs).get(address):
            raise GuestinitError(f"the kernel still files {where(rivals[0])} under {address}")
        prepared = mountpoints.prepare(self._brand, path)
        # Claimed first, so that a kill in between leaves no mount without an owner.
        export = finding.offer.leads_to or volume.export
        claim = Claim(volume.name, export, volume.mode, volume.options, prepared.files)
        self._claims.set(path, claim if ours else None)
        try:
            self._brand.mount(volume, address, finding.offer)
        finally:
            mount = self._mount_at(path)
            self._claims.set_alias(path, mount and _alias(volume, address, mount, finding.offer))
            made = mount and claim._replace(export=mount.export, device=mount.device)
            self._claims.set(path, made if ours else None)
        if mount is None:
            raise GuestinitError(f"the mount succeeded, but the mount table does not show {path}")
        if prepared.files:
            log.warning("%s: the mount hides local files, such as %s", path, prepared.files[0])
        return Done(finding.identity, prepared.made)

    def _unmount(self, mount: Mount, force: bool) -> None:
        now = self._mount_at(mount.mountpoint)
        if now is None:
            return
        if (now.device, now.export) != (mount.device, mount.export):
            raise GuestinitError(f"something else has been mounted on {mount.mountpoint}")
        require_uncovered(now)
        try:
            self._brand.unmount(mount, force)
        except BusyError as error:
            names = listed([str(holder) for holder in self._brand.holders(mount)])
            raise BusyError(f"{mount.mountpoint} is in use{names and ' by '}{names}") from error
        except HungError as error:
            # Linux takes the mount out of the table first, and only then waits for the server.
            if self._mount_at(mount.mountpoint):
                raise HungError(f"{error}: it may hold data that cannot be written") from error

    def _remount(self, volume: Volume, action: actions.Remount) -> Done:
        old, versions = action.mount, self._brand.versions
        if action.address != old.address or action.renews:  # nothing else is to change
            versions = tuple(dict.fromkeys((old.version, *versions)))
        # Nothing is taken down until there is something to put in its place.
        self._brand.require_mountable(volume.mountpoint)
        may_guess = action.asked or (action.address == old.address and not action.renews)
        examine = partial(self._examine, versions=versions, may_guess=may_guess)
        finding = examine(volume.as_in(old), action.address, expected=None)
        if action.in_place:
            again = partial(examine, volume, action.address, expected=finding.identity)
            self._heal(volume, action, action.in_place, finding, again)
            return Done(finding.identity)
        claim = self._claims.by_path.get(old.mountpoint)
        ours = action.asked or bool(claim and claim.covers(old))
        if action.asked:
            self._require_request(volume)
        self._vacate(
            volume._replace(hooks=None) if action.spares_hooks else volume, old, action.force
        )
        try:
            if volume.name in self._claims.stopped:  # that may have taken minutes
                finding = examine(volume, action.address, expected=finding.identity)
            done = self._mount(volume, action.address, finding, ours)
        except GuestinitError as error:
            # Back to the old address, and to the old options in case the new ones are the fault.
            former = volume._replace(mode=claim.mode, options=claim.options) if claim else volume
            try:
                there = examine(former, old.address, expected=finding.identity)
                self._mount(former, old.address, there, ours)
            except GuestinitError:
                stopped = volume.name in self._claims.stopped
                services = ", and its services stay stopped until it mounts" if stopped else ""
                raise GuestinitError(f"{error}; it is now unmounted{services}") from error
            self._start(volume)
            raise DisruptedError(f"{error}; it is mounted from {old.address} as before") from error
        return done

    def _heal(
        self,
        volume: Volume,
        action: actions.Remount,
        how: actions.InPlace,
        finding: Finding,
        examine_again: Callable[[], Finding],
    ) -> None:
        assert finding.offer
        renewal = Renewal(volume, action.mount, action.address, finding.offer, how.spared)

        def heal_even_if_busy() -> None:
            if volume.name in self._claims.stopped:  # that may have taken minutes
                examine_again()
            last = self._ask([how.last_look])[how.last_look] if how.last_look else None
            self._replace(renewal._replace(is_dead=bool(last and last.lacks_root)))

        try:
            self._replace(renewal)
        except BusyError:
            if volume.hooks and volume.hooks.stop:
                self._with_services_stopped(volume, heal_even_if_busy)
            elif how.last_look:
                heal_even_if_busy()
            else:
                raise

    def _replace(self, renewal: Renewal) -> None:
        volume, old, address, offer = renewal[:4]
        path, claim = old.mountpoint, self._claims.by_path.get(old.mountpoint)
        # A claim with no device covers either mount, so a kill leaves neither without an owner.
        if claim and claim.covers(old):
            self._claims.set(path, claim._replace(device=None))
        self._brand.heal(renewal)
        if (new := self._mount_at(path)) and new.device != old.device:
            self._claims.set_replaced(old.device)
            if not volume.is_followed:
                self._claims.set_alias(path, _alias(volume, address, new, offer))
            if claim and claim.covers(old):
                self._claims.set(path, claim._replace(export=new.export, device=new.device))
        elif new:
            raise GuestinitError(f"{path} has the same root as a new mount would")

    def _vacate(self, volume: Volume, mount: Mount, force: bool) -> None:
        try:
            return self._unmount(mount, force=False)
        except (BusyError, HungError) as error:
            if force:
                self._require_request(volume)
                return self._unmount(mount, force=True)
            if isinstance(error, HungError) or not (volume.hooks and volume.hooks.stop):
                raise
        return self._with_services_stopped(volume, partial(self._unmount, mount, force=False))

    def _with_services_stopped(self, volume: Volume, work: Callable[[], None]) -> None:
        """They stay stopped if it succeeds, until the plan has them started."""
        self._claims.set_stopped(volume.name, True)
        try:
            self._hook(volume, "stop")
            work()
        except GuestinitError as error:
            self._start(volume)
            raise DisruptedError(f"{error}; it is still mounted, and was started again") from error

    def _require_request(self, volume: Volume) -> None:
        if volume.name not in self._requested:
            raise GuestinitError("the command that asked for it has ended")

    def _start(self, volume: Volume) -> None:
        if volume.name in self._claims.stopped:
            self._hook(volume, "start")
            self._claims.set_stopped(volume.name, False)

    def _hook(self, volume: Volume, which: str) -> None:
        if volume.hooks and (argv := getattr(volume.hooks, which)):
            task = f"the {which} hook of {volume.name}"
            result = child.run(argv, volume.hooks.timeout, task, grace=_HOOK_GRACE, is_hook=True)
            if result.status:
                raise GuestinitError(f"{task} exited with {result.status}: {result.output[-200:]}")

    def _examine(
        self,
        volume: Volume,
        address: str,
        versions: tuple[int, ...],
        expected: Optional[Identity],
        may_guess: bool,
    ) -> Finding:
        """Unless we `may_guess`, a server that we cannot check will not do."""
        question = export_question(volume, address, versions)
        with self._brand.reaching(address, False), closing(Server(address, volume.port)) as server:
            finding = server.answer(question, Knowledge(expected), _TIMEOUT)
        is_enough = finding.offer and (finding.offer.is_checked or may_guess)
        if not is_enough or (expected and finding.verdict is not Verdict.SAME):
            raise GuestinitError(f"{address}: {finding.detail}")
        return finding

    def _mount_at(self, path: str) -> Optional[Mount]:
        return next((m for m in reversed(self._brand.observe().nfs) if m.mountpoint == path), None)
