from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.arguments import Arguments, require_same, require_same_arguments
from leveret.broker.binding import Binding, Destination, Matcher
from leveret.broker.errors import Code, RefusalError, describe
from leveret.broker.matchers.direct import DirectMatcher
from leveret.broker.matchers.fanout import FanoutMatcher
from leveret.broker.matchers.headers import HeadersMatcher
from leveret.broker.matchers.topic import TopicMatcher
from leveret.message.table import split_table

ALTERNATE: Final = "alternate-exchange"

EXCHANGE_TYPES: Final[dict[str, Callable[[], Matcher]]] = {
    "direct": DirectMatcher,
    "fanout": FanoutMatcher,
    "topic": TopicMatcher,
    "headers": HeadersMatcher,
}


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
    ) -> None:
        super().__init__(record_id, name, durable)
        if exchange_type not in EXCHANGE_TYPES:
            raise RefusalError(Code.COMMAND_INVALID, f"unknown exchange type '{exchange_type}'")
        self.description = describe("exchange", name, vhost)
        self.type = exchange_type
        self.auto_delete = auto_delete
        self.internal = internal
        self.arguments = arguments
        self.declared_alternate = Arguments(arguments, self.description).exchange_name(ALTERNATE)
        self.alternate = self.declared_alternate  # Or a policy's.
        self.publish_in: i64 = 0
        self.publish_out: i64 = 0  # Copies that those gave.
        self.matcher = EXCHANGE_TYPES[exchange_type]()
        self.bindings: dict[object, Binding] = {}  # Those from this exchange, by identity.

    def require_same(self, redeclared: "Exchange") -> None:
        subject = self.description
        require_same(subject, "type", redeclared.type, self.type)
        require_same(subject, "durable", redeclared.stored, self.stored)
        require_same(subject, "auto_delete", redeclared.auto_delete, self.auto_delete)
        require_same(subject, "internal", redeclared.internal, self.internal)
        received, current = split_table(redeclared.arguments), split_table(self.arguments)
        require_same_arguments(subject, [ALTERNATE], received, current)
