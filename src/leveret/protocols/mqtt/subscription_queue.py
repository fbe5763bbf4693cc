"""A queue that a client consumes, and the options of the subscriptions that feed it."""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.binding import Binding
from leveret.broker.queue.queue import Queue
from leveret.broker.routing.topic import TopicMatcher
from leveret.message.message import Message
from leveret.message.table import decode_table, encode_table
from leveret.protocols.mqtt.codec.fields import VARINT_MAX
from leveret.protocols.mqtt.codec.properties import SUBSCRIPTION_ID, number_property
from leveret.protocols.mqtt.codec.topics import DOLLAR, starts_with_wildcard

# A subscription's options: the low bits of SUBSCRIBE's byte, and its identifier above them.
QOS_BITS: Final = 3
NO_LOCAL: Final = 4
RETAIN_AS_PUBLISHED: Final = 8
ID_SHIFT: Final = 8

NO_MATCH: Final = -1

_QOS: Final = "x-mqtt-qos"
_ID: Final = "x-mqtt-subscription-id"
_RABBITMQ_OPTIONS: Final = "x-mqtt-subscription-opts"  # A table, in imported definitions.
_FLAGS: Final = {"x-mqtt-no-local": NO_LOCAL, "x-mqtt-retain-as-published": RETAIN_AS_PUBLISHED}


def binding_arguments(options: int) -> bytes:
    """Encode subscription options as binding arguments. The queue's name implies QoS 0 or 1."""
    arguments: dict[str, object] = {name: True for name, flag in _FLAGS.items() if options & flag}
    if options & QOS_BITS == 2:
        arguments[_QOS] = 2
    if options >> ID_SHIFT:
        arguments[_ID] = options >> ID_SHIFT
    return encode_table(arguments)


def options_of(binding: Binding, queue_qos: int) -> int:
    """Decode the subscription options in a binding's arguments."""
    arguments = decode_table(binding.arguments)
    imported = arguments.get(_RABBITMQ_OPTIONS)
    if isinstance(imported, dict):
        arguments = {f"x-mqtt-{name}": value for name, value in imported.items()}
        arguments[_ID] = imported.get("id")
    options = 2 if queue_qos and arguments.get(_QOS) == 2 else queue_qos
    identifier = arguments.get(_ID)
    if isinstance(identifier, int) and 0 < identifier <= VARINT_MAX:
        options |= identifier << ID_SHIFT
    return options | sum([flag for name, flag in _FLAGS.items() if arguments.get(name) is True])


@final
class SubscriptionQueue:
    """Finds the subscription options that apply to each message from one queue."""

    def __init__(self, queue: Queue, plain_qos: i64, *, is_shared: bool) -> None:
        self.queue = queue
        self.plain_qos = plain_qos
        self.is_shared = is_shared
        self.options: dict[Binding, int] = {}
        self._matcher = TopicMatcher()
        self._with_options: i64 = 0  # How many subscriptions have options besides `plain_qos`.
        # The result of `match`, and the address that it is cached for.
        self._address = b""
        self.qos: i64 = NO_MATCH
        self.retain_as_published = False
        self.accepts_local = True  # False if every matching subscription has No Local.
        self.identifiers = b""  # Subscription Identifiers, encoded as properties.

    def add(self, binding: Binding, options: int) -> None:
        self.options[binding] = options
        self._matcher.add(binding)
        self._with_options += int(options != self.plain_qos)
        self._address = b""

    def remove(self, binding: Binding) -> None:
        self._with_options -= int(self.options.pop(binding) != self.plain_qos)
        self._matcher.remove(binding)
        self._address = b""

    def match(self, message: Message) -> None:
        """Set `qos` and the fields after it for a message.

        One copy serves all the subscriptions that match, at the highest of their QoS.
        """
        address = message.address
        if address == self._address:
            return
        self._address = address
        self.qos, self.retain_as_published, self.accepts_local = self.plain_qos, False, True
        self.identifiers = b""
        key_at = 2 + i64(address[0])
        is_dollar_topic = key_at < len(address) and address[key_at] == DOLLAR
        if not self._with_options and not is_dollar_topic:
            return
        found: list[Binding] = []
        self._matcher.match(message.routing_key(), message, found)
        if is_dollar_topic:
            found = [binding for binding in found if not starts_with_wildcard(binding.key)]
        if found:
            self._combine([self.options[binding] for binding in found])
        elif is_dollar_topic:
            self.qos = NO_MATCH

    def _combine(self, matching: list[int]) -> None:
        self.qos = max([options & QOS_BITS for options in matching])
        self.retain_as_published = any([options & RETAIN_AS_PUBLISHED for options in matching])
        self.accepts_local = not all([options & NO_LOCAL for options in matching])
        identifiers = [options >> ID_SHIFT for options in matching if options >> ID_SHIFT]
        self.identifiers = b"".join(
            [number_property(SUBSCRIPTION_ID, identifier) for identifier in identifiers]
        )
