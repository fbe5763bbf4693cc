"""The exchange type `x-local-random`."""

from random import Random
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.binding import Binding, BindingSource, Matcher
from leveret.broker.errors import precondition_failed
from leveret.broker.queue.queue import Queue
from leveret.message.message import Message

_DRAWS_MAX: Final = 8


@final
class LocalRandomMatcher(Matcher):
    """Matches one binding at random, among those to queues that this node serves."""

    def __init__(self) -> None:
        self._bindings: list[Binding] = []
        self._indexes: dict[Binding, int] = {}
        self._random = Random(0)  # The seed is fixed, so that a simulation replays.

    def reads_keys(self) -> bool:
        return False

    def reads_headers(self) -> bool:
        return True  # No route may be cached.

    def add(self, binding: Binding) -> None:
        destination = binding.destination
        if binding.key:
            refusal = precondition_failed(f"Non empty binding '{binding.key}' key not permitted")
            raise refusal.at("routing_key")
        if isinstance(destination, BindingSource):
            raise precondition_failed("only a queue can be bound to an x-local-random exchange")
        if isinstance(destination, Queue) and destination.options.queue_type != "classic":
            raise precondition_failed(
                f"Queue type rabbit_{destination.options.queue_type}_queue not valid for this"
                " exchange type"
            )
        self._indexes[binding] = len(self._bindings)
        self._bindings.append(binding)

    def remove(self, binding: Binding) -> None:
        index, last = self._indexes.pop(binding), self._bindings.pop()
        if last is not binding:
            self._bindings[index], self._indexes[last] = last, index

    def match(self, key: str, message: Message, found: list[Binding]) -> i64:
        # A few draws nearly always find a local queue, without a look at every binding.
        for _ in range(min(_DRAWS_MAX, len(self._bindings))):
            binding = self._random.choice(self._bindings)
            if _is_served_here(binding):
                found.append(binding)
                return _DRAWS_MAX
        local = [binding for binding in self._bindings if _is_served_here(binding)]
        if local:
            found.append(self._random.choice(local))
        return _DRAWS_MAX + len(self._bindings)


def _is_served_here(binding: Binding) -> bool:
    queue = binding.destination
    return (
        isinstance(queue, Queue)
        and not queue.deleted
        and queue.is_local()
        and queue.down_reason is None
    )
