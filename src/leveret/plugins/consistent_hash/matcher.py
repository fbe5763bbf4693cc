"""The consistent-hash exchange: which part of a message is hashed, and what a binding weighs."""

import heapq
import re
from itertools import count

from leveret.broker.arguments import Arguments
from leveret.broker.binding import Binding, Matcher
from leveret.broker.routing.exchange import Exchange
from leveret.message.message import Message
from leveret.message.properties import (
    CORRELATION_ID,
    MESSAGE_ID,
    TIMESTAMP,
    Properties,
    split_properties,
)
from leveret.message.table import decode_value, is_integer, to_bytes
from leveret.plugin import precondition_failed
from leveret.plugins.consistent_hash.rings import HashRings

_PROPERTIES = {"correlation_id": CORRELATION_ID, "message_id": MESSAGE_ID, "timestamp": TIMESTAMP}
_PROPERTY_FIELD = "arguments.hash-property"
_INTEGER = re.compile(r"[+-]?[0-9]+")
_STEPS_PER_HASH = 16


class _Bindings:
    """The bindings to one destination. Only the heaviest counts, or the oldest of equal ones."""

    __slots__ = ("_heap", "_rows")

    def __init__(self) -> None:
        self._rows: dict[Binding, tuple[int, int, Binding]] = {}
        # Removed rows stay until they reach the top.
        self._heap: list[tuple[int, int, Binding]] = []

    def __len__(self) -> int:
        return len(self._rows)

    def heaviest(self) -> Binding:
        return self._heap[0][2]

    def weight(self) -> int:
        return -self._heap[0][0] if self._heap else 0

    def add(self, binding: Binding, weight: int, serial: int) -> None:
        row = self._rows[binding] = -weight, serial, binding
        heapq.heappush(self._heap, row)

    def remove(self, binding: Binding) -> None:
        del self._rows[binding]
        if len(self._heap) > 2 * len(self._rows):
            self._heap = sorted(self._rows.values())
        while self._heap and self._rows.get(self.heaviest()) is not self._heap[0]:
            heapq.heappop(self._heap)


class ConsistentHashMatcher(Matcher):
    """Routes each message to one destination, with odds in proportion to the binding keys."""

    def __init__(self, arguments: Arguments) -> None:
        self._header = arguments.text("hash-header")
        name = arguments.text("hash-property")
        if name is not None and self._header is not None:
            refusal = precondition_failed("hash-header and hash-property are mutually exclusive")
            raise refusal.because("excludes_other", other="hash-header").at(_PROPERTY_FIELD)
        if name is not None and name not in _PROPERTIES:
            refusal = precondition_failed(f"Unsupported property: {name}").at(_PROPERTY_FIELD)
            raise refusal.because("not_a_choice", choices=", ".join(_PROPERTIES))
        self._property = None if name is None else _PROPERTIES[name]
        self._rings = HashRings()
        self._bindings: dict[bytes, _Bindings] = {}  # Keyed by destination.
        self._serials = count()

    def reads_keys(self) -> bool:
        """Return False, so that keys in `CC` and `BCC` produce no further copies."""
        return False

    def reads_headers(self) -> bool:
        return self._header is not None or self._property is not None

    def add(self, binding: Binding) -> None:
        name, weight = _destination_name(binding), _parse_weight(binding.key)
        self._bindings.setdefault(name, _Bindings()).add(binding, weight, next(self._serials))
        self._update_weight(name)

    def remove(self, binding: Binding) -> None:
        name = _destination_name(binding)
        self._bindings[name].remove(binding)
        self._update_weight(name)
        if not self._bindings[name]:
            del self._bindings[name]

    def match(self, key: str, message: Message, found: list[Binding]) -> int:
        if not self._bindings:
            return 1
        found.append(self._bindings[self._rings.owner(self._hash_input(key, message))].heaviest())
        return _STEPS_PER_HASH + 4 * self._rings.steps + self._rings.points_inserted

    def _update_weight(self, name: bytes) -> None:
        weight = self._bindings[name].weight()
        if weight != self._rings.weights.get(name):
            if name in self._rings.weights:
                self._rings.remove(name)
            if weight:
                self._rings.add(name, weight)

    def _hash_input(self, key: str, message: Message) -> bytes:
        """Return the bytes to hash. Messages that lack the value all go one way, as in RabbitMQ."""
        if self._property is not None:
            return split_properties(message.properties).get(self._property, b"")
        if self._header is None:
            return to_bytes(key)
        value = Properties(message.properties).headers().get(self._header, b"S")
        if is_integer(value):  # Clients choose different widths, and STOMP has only text.
            return str(decode_value(value)).encode()
        return value[5:] if value[0] in b"Sx" else value


def _destination_name(binding: Binding) -> bytes:
    kind = b"exchange " if isinstance(binding.destination, Exchange) else b"queue "
    return kind + to_bytes(binding.destination.name)


def _parse_weight(key: str) -> int:
    if not _INTEGER.fullmatch(key):
        shown = f'<<"{key}">>' if key else "<<>>"
        refusal = precondition_failed(f"The binding key must be an integer: {shown}")
        raise refusal.because("wrong_type", expected="integer").at("routing_key")
    if int(key) <= 0:
        refusal = precondition_failed("The binding key must be greater than 0")
        raise refusal.because("too_small", min=1).at("routing_key")
    return int(key)
