"""Says what it means for a volume that its action has failed."""

from guestinit.errors import BusyError, HungError, LockedError
from guestinit.plan import Decision, actions, locks
from guestinit.plan.causes import why
from guestinit.volumes.dispatcher import Dispatcher, Failure


def shown(dispatcher: Dispatcher, planned: Decision) -> Decision:
    """The decision as an operator should see it, given what is under way and what failed."""
    decision = dispatcher.running.get(planned.mountpoint, planned)
    failure, action = dispatcher.failure(decision), decision.action
    if failure is None or failure.is_shared or action is None:
        return decision
    if action.kind == "mount":
        return decision.because("mount failed", failure=failure)
    if isinstance(failure.error, LockedError):
        return locks.waiting(decision, action, str(failure))
    if action.kind == "unlock":
        return decision.because("unlock failed", failure=failure)
    if action.kind == "move" and not action.mounts[0].group:
        return decision.blocked("relay failed", address=action.address, failure=failure)
    if action.kind == "move":
        decision = decision.because("move failed", address=action.address, failure=failure)
        return decision if failure.is_early else decision.also("keeps failing")
    if action.kind == "start":
        return decision.blocked("start failed", failure=failure)
    if action.kind == "remount" and decision.state not in ("mounted", "stale"):
        return _not_remounted(decision, action, failure)
    topic = "in use" if failure.was_in_use else "failed"
    return decision.because(topic, need=[*decision.why], failure=failure)


def _not_remounted(decision: Decision, remount: actions.Remount, failure: Failure) -> Decision:
    ways: dict[type, str] = {HungError: "force", BusyError: "stop users"}
    return decision.blocked(
        "remount failed",
        fault="in-use" if failure.was_in_use else "action-failed",
        address=remount.address,
        need=[*decision.why] or remount.why,
        failure=failure,
        way=why(ways.get(type(failure.error), "mend")),
    )
