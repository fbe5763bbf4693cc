from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.broker.arguments import Arguments, require_same, require_same_arguments
from leveret.broker.binding import Binding, Destination, Matcher
from leveret.broker.errors import Code, RefusalError, describe
from leveret.broker.matchers.direct import DirectMatcher
from leveret.broker.matchers.fanout import FanoutMatcher
from leveret.broker.matchers.headers import HeadersMatcher
from leveret.broker.matchers.topic import TopicMatcher
from leveret.message.table import split_table

if TYPE_CHECKING:
    from leveret.broker.queue import Queue

ALTERNATE: Final = "alternate-exchange"
DELAYED: Final = "x-delayed-message"
DELAYED_TYPE: Final = "x-delayed-type"

ExchangeTypes = dict[str, Callable[[Arguments], Matcher]]

BUILT_IN_TYPES: Final[ExchangeTypes] = {
    "direct": lambda arguments: DirectMatcher(),
    "fanout": lambda arguments: FanoutMatcher(),
    "topic": lambda arguments: TopicMatcher(),
    "headers": lambda arguments: HeadersMatcher(),
}


def make_matcher(types: ExchangeTypes, exchange_type: str, arguments: Arguments) -> Matcher:
    """Refuses an unknown type, and arguments that the type does not accept."""
    if exchange_type == DELAYED:
        exchange_type = arguments.text(DELAYED_TYPE) or ""
        if exchange_type not in types:
            refusal = arguments.invalid(DELAYED_TYPE, "it must be an existing exchange type")
            raise refusal.because("not_a_choice", choices=", ".join(types))
    if exchange_type not in types:
        refusal = RefusalError(Code.COMMAND_INVALID, f"unknown exchange type '{exchange_type}'")
        raise refusal.because("not_a_choice", choices=", ".join([*types, DELAYED])).at("type")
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
        self.routes_as = fields.text(DELAYED_TYPE) if exchange_type == DELAYED else exchange_type
        self.declared_alternate = fields.exchange_name(ALTERNATE)
        self.alternate = self.declared_alternate  # Or a policy's.
        self.publish_in: i64 = 0
        self.publish_out: i64 = 0  # Copies that those gave.
        self.matcher = matcher
        self.waiting_room: Queue | None = None  # Of a delayed exchange.
        self.bindings: dict[object, Binding] = {}  # Those from this exchange, by identity.

    def require_same(self, redeclared: Exchange) -> None:
        subject = self.description
        require_same(subject, "type", redeclared.type, self.type)
        require_same(subject, "durable", redeclared.stored, self.stored)
        require_same(subject, "auto_delete", redeclared.auto_delete, self.auto_delete)
        require_same(subject, "internal", redeclared.internal, self.internal)
        received, current = split_table(redeclared.arguments), split_table(self.arguments)
        compared = [ALTERNATE, DELAYED_TYPE] if self.type == DELAYED else [ALTERNATE]
        require_same_arguments(subject, compared, received, current)
