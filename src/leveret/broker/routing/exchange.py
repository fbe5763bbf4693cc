from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.broker.arguments import Arguments, require_same, require_same_arguments
from leveret.broker.binding import Binding, Destination, Matcher
from leveret.broker.errors import RefusalError, ReplyCode, describe
from leveret.broker.routing.direct import DirectMatcher
from leveret.broker.routing.fanout import FanoutMatcher
from leveret.broker.routing.headers import HeadersMatcher
from leveret.broker.routing.topic import TopicMatcher
from leveret.message.table import split_table

if TYPE_CHECKING:
    from leveret.broker.queue.queue import Queue

ALTERNATE_EXCHANGE_ARGUMENT: Final = "alternate-exchange"
DELAYED_EXCHANGE_TYPE: Final = "x-delayed-message"
DELAYED_TYPE_ARGUMENT: Final = "x-delayed-type"

ExchangeTypes = dict[str, Callable[[Arguments], Matcher]]

BUILT_IN_EXCHANGE_TYPES: Final[ExchangeTypes] = {
    "direct": lambda arguments: DirectMatcher(),
    "fanout": lambda arguments: FanoutMatcher(),
    "topic": lambda arguments: TopicMatcher(),
    "headers": lambda arguments: HeadersMatcher(),
}


def make_matcher(types: ExchangeTypes, exchange_type: str, arguments: Arguments) -> Matcher:
    """Refuses an unknown type, and arguments that the type does not accept."""
    if exchange_type == DELAYED_EXCHANGE_TYPE:
        exchange_type = arguments.text(DELAYED_TYPE_ARGUMENT) or ""
        if exchange_type not in types:
            refusal = arguments.invalid(
                DELAYED_TYPE_ARGUMENT, "it must be an existing exchange type"
            )
            raise refusal.because("not_a_choice", choices=", ".join(types))
    if exchange_type not in types:
        refusal = RefusalError(
            ReplyCode.COMMAND_INVALID, f"unknown exchange type '{exchange_type}'"
        )
        raise refusal.because(
            "not_a_choice", choices=", ".join([*types, DELAYED_EXCHANGE_TYPE])
        ).at("type")
    return types[exchange_type](arguments)


@final
class Exchange(Destination):
    def __init__(
        self,
        record_id: i64,
        vhost: str,
        name: str,
        exchange_type: str,
        durable: bool,
        auto_delete: bool,
        internal: bool,
        arguments: bytes,
        matcher: Matcher,
    ) -> None:
        super().__init__(record_id, name, durable)
        self.description = describe("exchange", name, vhost)
        self.type = exchange_type
        self.auto_delete = auto_delete
        self.internal = internal
        self.arguments = arguments
        fields = Arguments(arguments, self.description)
        # The type by which it routes.
        self.routing_type = (
            fields.text(DELAYED_TYPE_ARGUMENT)
            if exchange_type == DELAYED_EXCHANGE_TYPE
            else exchange_type
        )
        self.declared_alternate = fields.exchange_name(ALTERNATE_EXCHANGE_ARGUMENT)
        self.alternate = self.declared_alternate  # Or a policy's.
        self.publish_in: i64 = 0
        self.publish_out: i64 = 0  # Copies that those gave.
        self.matcher = matcher
        self.delay_queue: Queue | None = None  # Of a delayed exchange.
        self.bindings: dict[object, Binding] = {}  # Those from this exchange, by identity.

    def require_equivalent(self, redeclared: Exchange) -> None:
        subject = self.description
        require_same(subject, "type", redeclared.type, self.type)
        require_same(subject, "durable", redeclared.stored, self.stored)
        require_same(subject, "auto_delete", redeclared.auto_delete, self.auto_delete)
        require_same(subject, "internal", redeclared.internal, self.internal)
        received, current = split_table(redeclared.arguments), split_table(self.arguments)
        compared = (
            [ALTERNATE_EXCHANGE_ARGUMENT, DELAYED_TYPE_ARGUMENT]
            if self.type == DELAYED_EXCHANGE_TYPE
            else [ALTERNATE_EXCHANGE_ARGUMENT]
        )
        require_same_arguments(subject, compared, received, current)
