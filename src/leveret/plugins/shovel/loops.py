"""A shovel that is given back all that it moves would keep its broker busy for ever."""

from leveret.broker.errors import precondition_failed
from leveret.plugins.shovel.definition import Definition, ShovelEnd


def require_no_loop(definition: Definition) -> None:
    """With `src-delete-after` a loop ends, and serves to rotate a queue or amend its messages."""
    source, destination = definition.source, definition.destination
    is_endless = definition.delete_after == "never"
    if is_endless and source.addresses() == destination.addresses() and _feeds(destination, source):
        kind = "exchange" if source.queue is None else "queue"
        raise precondition_failed(
            f"it would move each message from the {kind} '{source.queue or source.exchange}' back"
            " into it, for ever; change the destination, or set src-delete-after"
        ).because("shovel_loop")


def _feeds(destination: ShovelEnd, source: ShovelEnd) -> bool:
    """Whatever the bindings are. What the destination does not name, a message keeps."""
    if source.queue is not None:
        queue = destination.key if destination.exchange == "" else destination.queue
        return queue == source.queue
    return (
        destination.queue is None
        and destination.exchange in (None, source.exchange)
        and destination.key in (None, source.key or "")
    )
