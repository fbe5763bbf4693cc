"""Waiting for a change of definitions, which only on a single node holds at once."""

from leveret.broker.broker import Broker
from leveret.broker.errors import refusal_in
from leveret.runtime.pending import NotYetError, Pending
from leveret.runtime.scheduler import Procedure


def require_done(pending: Pending | None) -> None:
    """Has the request taken again when it is, and refuses the request if it has failed."""
    if pending is not None and not pending.done:
        raise NotYetError(pending)
    if pending is not None and pending.failure is not None:
        raise refusal_in(pending.failure)


def require_agreed(broker: Broker, change: Pending | None) -> None:
    """For a request that can be taken again."""
    if broker.registry is not None:
        require_done(change)


def agreed(broker: Broker, change: Pending | None) -> Procedure:
    """For a procedure."""
    if broker.registry is not None and change is not None:
        yield change
        require_done(change)
