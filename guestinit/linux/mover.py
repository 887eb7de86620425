"""Moves mounts with their files open, and chooses between `repoint` and `redirect`."""

from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

from guestinit.errors import GuestinitError
from guestinit.linux import detached, hold, ktls, mountstats, nfsfs, sockets
from guestinit.linux.firewall.holds import Hold
from guestinit.linux.firewall.owner import Firewall
from guestinit.linux.firewall.redirects import State
from guestinit.linux.locking import Locking
from guestinit.linux.redirect import Redirector
from guestinit.linux.repoint import resend, sunrpc
from guestinit.linux.repoint.repointer import Repointer
from guestinit.linux.stalls import Stalls
from guestinit.model import Mount, Move, Route
from guestinit.nfs import confirm
from guestinit.runtime import child, jobs, routes
from guestinit.runtime.store import Store

_LAST_LOOK = 8  # seconds for which calls are kept from a server that may wake
_FIRST_RESENDS = 1.2  # seconds for which a command stays to recover replies
_SLEEP_AFTER_ABORT = 3  # seconds, a constant in the kernel


class Mover:
    def __init__(
        self, root: Path, store: Store, stalls: Stalls, tables: Callable[[], nfsfs.Tables]
    ) -> None:
        self.firewall = firewall = Firewall(root, store)
        self.repointer, self.redirector = Repointer(root, store), Redirector(firewall)
        self.locking = Locking(root, store, firewall)
        self._root = root
        self._stalls = stalls
        self._tables = tables

    def place(self, mounts: Sequence[Mount], strategy: str) -> tuple[Mount, ...]:
        """Gives the kernel's mounts their groups, and the addresses that they really reach."""
        given, mounts = mounts, [mount for mount in mounts if mount.is_of_our_network]
        repointable: dict[Mount, Mount] = {}
        if strategy in ("auto", "repoint") and self.repointer.is_supported():
            # rpc.gssd keeps the address that it first read, and TLS connects through a transport
            # of its own. A repoint would take every transport at their address.
            fixed = {mount.address for mount in mounts if mount.security.needs_handshake}
            free = [m for m in mounts if ":" not in m.address and m.address not in fixed]
            repointable = dict(zip(free, self.repointer.group(free)))
        rules = self.firewall.redirects()
        can_redirect = strategy in ("auto", "redirect") and self.firewall.is_installed
        # From version 4.1 the kernel refuses callbacks from any address but a mount's first, so
        # after a repoint no delegation could be recalled.
        called_back = {mount.address for mount in mounts if mount.minor_version and can_redirect}
        # A forward's redirect must lead where its mounts are.
        called_back |= self.firewall.forwards().keys() if can_redirect else set()
        called_back -= {m.address for m in repointable.values() if m.group != m.first_address}
        called_back -= {m.address for m in repointable.values() if not m.route.is_whole}

        def placed(mount: Mount) -> Mount:
            rule = rules.get(mount.address)
            other = repointable.get(mount)
            is_preferred = rule or mount.address in called_back
            # A redirect needs a route to the address that the kernel believes in.
            if other and not (is_preferred and routes.source_for(mount.address)):
                torn = other.route._replace(condition="torn")
                return other._replace(address=rule.target, route=torn) if rule else other
            route = Route("redirect", f"redirected from {mount.address}", mount.address)
            if not rule:
                return mount._replace(route=route) if can_redirect else mount
            if rule.state is State.DISTURBED:
                route = route._replace(condition="disturbed")
            elif rule.state is not State.WORKING:
                route = route._replace(condition="torn")
            return mount._replace(address=rule.target, route=route)

        return tuple(placed(m) if m.options.is_tcp and m.is_of_our_network else m for m in given)

    def move(self, moves: Sequence[Move], mounts: Sequence[Mount]) -> None:
        """`mounts` are all that there are, as `place` gave them. Only planned moves need them."""
        ktls.require_flow(self._root, moves)
        redirected, repointed = self._divide(moves)
        working = [mount for move in moves if move.planned for mount in move.mounts]
        asleep = [m for move in moves if move.last_look and not move.planned for m in move.mounts]
        muting = self.firewall.holding("failover", Hold(asleep, _LAST_LOOK))
        holding = hold.held(self.firewall, working, partial(self._traffic, working))
        with (
            self.locking.moving(moves, mounts),
            holding if working else nullcontext(False) as is_held,
            muting if asleep and self.firewall.is_installed else nullcontext(),
        ):
            for move in moves:
                self._look_last(move)
            self.locking.require_free(moves, is_held)
            ktls.prepare(self._root, moves)
            if repointed:
                self.repointer.move(repointed, self._kernels())
            if redirected:
                self.redirector.point(redirected, self._hurry)
        self._await_io(moves)
        self.repointer.confirm(repointed)
        if redirected:
            self.redirector.confirm(redirected)
        # A move that is being finished may have cut off a working connection too.
        finished = [move for move in moves if move.address == move.mounts[0].address]
        for move in (move for move in moves if move.planned):
            jobs.submit(partial(self._recover_replies, move))
        recoveries = [jobs.submit(partial(self._recover_replies, move)) for move in finished]
        futures.wait(recoveries, _FIRST_RESENDS)

    def repoint_the_redirected(self, mounts: Sequence[Mount]) -> None:
        """But for those that may need their callbacks: a lost lock is worse than a hang."""
        rules = self.firewall.redirects() if self.repointer.is_supported() else {}
        for old, rule in rules.items():
            group = [mount for mount in mounts if mount.route.via == old]
            seen = [mount for mount in group if mount.mountpoint]
            is_called_back = any(m.minor_version if m in seen else m.version == 4 for m in group)
            is_caught = rule.target in rules or old in self.firewall.forwards()
            if seen and not (is_called_back or is_caught or ":" in old):
                moves = [Move(tuple(m._replace(address=old) for m in group), rule.target)]
                with hold.held(self.firewall, group, partial(self._traffic, group)):
                    self.repointer.move(moves, self._kernels())
                self._await_io(moves)
                self.repointer.confirm(moves)

    def reconnect(self, mount: Mount) -> None:
        servers = {(mount.believed_address, mount.port)}
        old = sockets.established(servers)
        self._hurry(servers)
        sockets.drop(() if ktls.is_clogged(self._root, [mount]) else old)
        self._stalls.expect_a_connection()  # which a last reset of the old one may have fenced

    def tidy(self) -> None:
        self.forget_transports()
        self.repointer.save()
        self.locking.save()
        self.keep_redirects()
        mounts = self._kernels()
        in_use = {(mount.address, mount.port) for mount in mounts}
        if in_use:
            sockets.drop_orphans(in_use)
        # A move that was killed, and whose record is lost, may have left a socket behind.
        sockets.drop_nfs({(mount.first_address, mount.port) for mount in mounts} - in_use)

    def forget_transports(self) -> None:
        self.repointer.prune(self._kernels)

    def keep_redirects(self) -> None:
        """Those that a mount needs, and no others."""
        self.redirector.keep_only({mount.address for mount in self._kernels()})

    def _await_io(self, moves: Sequence[Move]) -> None:
        confirm.await_io([detached.within_reach(self._root / "proc", move) for move in moves])

    def _look_last(self, move: Move) -> None:
        """A look counts only if the old server did nothing meanwhile. It may have, with no hold or
        one that has lapsed."""
        if move.last_look:
            before = self._traffic(move.mounts).received
            move.last_look()
            if self._traffic(move.mounts).received != before:
                raise GuestinitError("it was in use while the two servers were compared")

    def _hurry(self, servers: set[sockets.Server]) -> None:
        """Cuts TCP's backoff short for the connections that are being made. Destroying one makes
        its callers sleep, so that is the last resort."""
        waiting = [each for each in sockets.nfs_connections(servers) if each.is_connecting]
        if self.repointer.is_supported():
            if addresses := {each.destination for each in waiting if ":" not in each.destination}:
                task, switches = f"reconnecting to {min(addresses)}", self._root / sunrpc.SWITCHES
                with suppress(GuestinitError, OSError):  # the kernel will try again by itself
                    addresses -= child.call(task, 1, sunrpc.restart_connecting, switches, addresses)
            waiting = [each for each in waiting if each.destination not in addresses]
        sockets.drop(each for each in waiting if each.retries_in > _SLEEP_AFTER_ABORT)

    def _divide(self, moves: Sequence[Move]) -> tuple[dict[str, Move], list[Move]]:
        """The redirects by original address, and the repoints."""
        mounts, redirected, repointed = self._kernels(), {}, []
        believed = {m.device: m.address for m in mounts if m.is_shown}
        for move in moves:
            first = move.mounts[0]
            original = believed.get(first.device, first.believed_address)
            if first.route.via:
                redirected[original] = move
            elif move.address == original or move.address not in self.firewall.redirects():
                members = (
                    m._replace(address=believed.get(m.device, m.address)) for m in move.mounts
                )
                repointed.append(move._replace(mounts=tuple(members)))
            # Repointed there, it would be caught by another server's redirect.
            elif {m.device for m in mounts if m.address == original} <= _devices(move):
                redirected[original] = move
            else:
                raise GuestinitError(
                    f"other mounts are redirected from {move.address}; remounting them frees it"
                )
        return redirected, repointed

    def _traffic(self, mounts: Sequence[Mount]) -> hold.Traffic:
        # Mounts of one client show the same transports, which must count once.
        clients = {
            (m.first_address, m.version, m.minor_version): m.mountpoint
            for m in mounts
            if m.is_shown
        }
        counters = mountstats.counters(self._root / "proc", set(clients.values()))
        believed = {mount.believed_address for mount in mounts}
        pending = sunrpc.pending(self._root / sunrpc.SWITCHES, believed)
        return hold.Traffic(sum(c[0] for c in counters), sum(c[1] for c in counters), pending)

    def _recover_replies(self, move: Move) -> None:
        # Version 4 answers a copy, with an order to wait that nothing can cut short.
        mounts = [m for m in self._kernels() if m.device in _devices(move) and m.version == 3]
        if mounts:
            paths = {mount.mountpoint for mount in mounts}
            counters = partial(mountstats.counters, self._root / "proc", paths)
            resend.recover(counters, partial(self.reconnect, mounts[0]))

    def _kernels(self) -> Sequence[Mount]:
        return [mount for mount in self._tables().mounts if mount.is_of_our_network]


def _devices(move: Move) -> set[str]:
    return {mount.device for mount in move.mounts}
