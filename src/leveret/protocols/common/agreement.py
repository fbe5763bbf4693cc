"""Waiting for a change of definitions, which only on a single node holds at once."""

from leveret.broker.broker import Broker
from leveret.broker.errors import as_refusal
from leveret.runtime.future import Future, NotYetError
from leveret.runtime.scheduler import Procedure


def require_done(pending: Future | None) -> None:
    """Has the request taken again when it is, and refuses the request if it has failed."""
    if pending is not None and not pending.done:
        raise NotYetError(pending)
    if pending is not None and pending.error is not None:
        raise as_refusal(pending.error)


def require_agreed(broker: Broker, change: Future | None) -> None:
    """For a request that can be taken again."""
    if broker.registry is not None:
        require_done(change)


def agreed(broker: Broker, change: Future | None) -> Procedure:
    """For a procedure."""
    if broker.registry is not None and change is not None:
        yield change
        require_done(change)
