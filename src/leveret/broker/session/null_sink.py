"""A sink that sends nothing."""

from typing import final

from mypy_extensions import i64

from leveret.broker.errors import RefusalError
from leveret.broker.session.subscription import DeliverySink, Subscription
from leveret.message.message import Message


@final
class NullSink(DeliverySink):
    """The sink of a session that has no consumer, and publishes nothing as mandatory."""

    def deliver(
        self, subscription: Subscription, tag: i64, message: Message, redelivered: bool
    ) -> None:
        pass

    def return_unroutable(self, message: Message) -> None:
        pass

    def on_consumer_cancelled(self, subscription: Subscription) -> None:
        pass

    def fail(self, refusal: RefusalError) -> None:
        pass
