"""A queue that a client consumes, and what its subscriptions say of each message there."""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.binding import Binding
from leveret.broker.queue.queue import Queue
from leveret.broker.routing.topic import TopicMatcher
from leveret.message.message import Message
from leveret.message.table import decode_table, encode_table
from leveret.protocols.mqtt.fields import VARINT_MAX
from leveret.protocols.mqtt.properties import SUBSCRIPTION_ID, number
from leveret.protocols.mqtt.topics import DOLLAR, starts_with_wildcard

# A subscription's options: the low bits of SUBSCRIBE's byte, and its identifier above them.
QOS_BITS: Final = 3
NO_LOCAL: Final = 4
RETAIN_AS_PUBLISHED: Final = 8
ID_SHIFT: Final = 8

NO_MATCH: Final = -1

_QOS: Final = "x-mqtt-qos"
_ID: Final = "x-mqtt-subscription-id"
_FLAGS: Final = {"x-mqtt-no-local": NO_LOCAL, "x-mqtt-retain-as-published": RETAIN_AS_PUBLISHED}


def binding_arguments(options: int) -> bytes:
    """None for a plain subscription of QoS 0 or 1, which its queue tells."""
    arguments: dict[str, object] = {name: True for name, flag in _FLAGS.items() if options & flag}
    if options & QOS_BITS == 2:
        arguments[_QOS] = 2
    if options >> ID_SHIFT:
        arguments[_ID] = options >> ID_SHIFT
    return encode_table(arguments)


def options_of(binding: Binding, queue_qos: int) -> int:
    arguments = decode_table(binding.arguments)
    options = 2 if queue_qos and arguments.get(_QOS) == 2 else queue_qos
    identifier = arguments.get(_ID)
    if isinstance(identifier, int) and 0 < identifier <= VARINT_MAX:
        options |= identifier << ID_SHIFT
    return options | sum([flag for name, flag in _FLAGS.items() if arguments.get(name) is True])


@final
class Mailbox:
    def __init__(self, queue: Queue, plain_qos: i64, is_shared: bool) -> None:
        self.queue = queue
        self.plain_qos = plain_qos
        self.is_shared = is_shared
        self.options: dict[Binding, int] = {}
        self._matcher = TopicMatcher()
        self._unusual: i64 = 0  # How many subscriptions ask for more than `plain_qos`.
        # What `match` found, and for which address.
        self._address = b""
        self.qos: i64 = NO_MATCH
        self.keeps_retain = False
        self.takes_own = True  # Whether it wants the message from its own client too.
        self.identifiers = b""  # As properties.

    def add(self, binding: Binding, options: int) -> None:
        self.options[binding] = options
        self._matcher.add(binding)
        self._unusual += int(options != self.plain_qos)
        self._address = b""

    def remove(self, binding: Binding) -> None:
        self._unusual -= int(self.options.pop(binding) != self.plain_qos)
        self._matcher.remove(binding)
        self._address = b""

    def match(self, message: Message) -> None:
        """One copy serves all the subscriptions that match, at the highest of their QoS."""
        address = message.address
        if address == self._address:
            return
        self._address = address
        self.qos, self.keeps_retain, self.takes_own = self.plain_qos, False, True
        self.identifiers = b""
        key_at = 2 + i64(address[0])
        is_hidden = key_at < len(address) and address[key_at] == DOLLAR
        if not self._unusual and not is_hidden:
            return
        found: list[Binding] = []
        self._matcher.match(message.routing_key(), message, found)
        if is_hidden:
            found = [binding for binding in found if not starts_with_wildcard(binding.key)]
        if found:
            self._combine([self.options[binding] for binding in found])
        elif is_hidden:
            self.qos = NO_MATCH

    def _combine(self, matching: list[int]) -> None:
        self.qos = max([options & QOS_BITS for options in matching])
        self.keeps_retain = any([options & RETAIN_AS_PUBLISHED for options in matching])
        self.takes_own = not all([options & NO_LOCAL for options in matching])
        identifiers = [options >> ID_SHIFT for options in matching if options >> ID_SHIFT]
        self.identifiers = b"".join([number(SUBSCRIPTION_ID, each) for each in identifiers])
