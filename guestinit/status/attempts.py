"""Says what it means for a volume that its action has failed."""

from guestinit.errors import BusyError, HungError, LockedError
from guestinit.plan import Decision, actions, locks
from guestinit.plan.arrive import remounting
from guestinit.volumes.dispatcher import Dispatcher, Failure

_AGAIN = "it is tried again"


def shown(dispatcher: Dispatcher, planned: Decision) -> Decision:
    """The decision as an operator should see it, given what is under way and what failed."""
    decision = dispatcher.running.get(planned.mountpoint, planned)
    failure, action = dispatcher.failure(decision), decision.action
    if failure is None or failure.is_shared or action is None:
        return decision
    if action.kind == "mount":
        return decision.because("action-failed", str(failure), "guestinit doctor")
    if isinstance(failure.error, LockedError):
        return locks.waiting(decision, action, str(failure))
    if action.kind == "unlock":
        reason = f"{action.why}, and freeing fails: {failure}"
        step = f"free them on the server; {remounting(decision)} then ends this"
        return decision.because("locks-stranded", reason, step)
    if action.kind == "move":
        return _not_moved(decision, action, failure)
    if action.kind == "start":
        return decision.blocked("action-failed", str(failure), f"correct the start hook; {_AGAIN}")
    if action.kind == "remount" and decision.state not in ("mounted", "stale"):
        return _not_remounted(decision, action, failure)
    reason = f"{decision.reason}: {failure}"
    if failure.was_in_use:
        return decision.because("in-use", reason, f"stop what uses {decision.mountpoint}; {_AGAIN}")
    return decision.because("action-failed", reason, f"remove the cause; {_AGAIN}")


def _not_moved(decision: Decision, move: actions.Move, failure: Failure) -> Decision:
    if not move.mounts[0].group:
        reason = f"it is in use, and cannot be relayed to {move.address}: {failure}"
        step = f"remove the cause, or stop what uses {decision.mountpoint}; {_AGAIN}"
        return decision.blocked("action-failed", reason, step)
    reason = f"the move to {move.address} is not done: {failure}"
    step = f"keep the old address, and run `guestinit doctor`; {_AGAIN}"
    return decision.because("action-failed", reason, None if failure.is_early else step)


def _not_remounted(decision: Decision, remount: actions.Remount, failure: Failure) -> Decision:
    step = f"remove the cause, then: guestinit remount {decision.name}"
    if isinstance(failure.error, HungError):
        command = f"guestinit remount --force {decision.name}"
        step = f"bring the old server back, or accept the loss: {command}"
    elif isinstance(failure.error, BusyError):
        step = f"stop what uses {decision.mountpoint}; {_AGAIN}"
    need = f"it must be remounted from {remount.address} ({decision.reason})"
    reason = f"{need}, but {failure}; {step}"
    return decision.blocked("in-use" if failure.was_in_use else "action-failed", reason, step)
