"""Keeps out of a queue the messages that its filter does not match.

It suits a queue that serves one subscriber, such as that of a JMS topic. There, a consumer's filter
would leave the other messages to pile up.
"""

from typing import final

from mypy_extensions import i64

from leveret.broker.filters.arguments import ADMISSION_FILTERS, read_filter
from leveret.broker.filters.filter import Filter
from leveret.broker.queue.feature import ADMIT, HANDLED, Feature, FeatureContext
from leveret.broker.queue.options import QueueOptions
from leveret.broker.queue.publishing import PublishOptions, PublishOutcome
from leveret.message.message import Message


@final
class AdmissionFilter(Feature):
    """Passes over a message that does not match, as a binding would. That counts as no discard."""

    def __init__(self, queue: FeatureContext) -> None:
        self._scheduler = queue.scheduler
        self._filter: Filter | None = None

    @staticmethod
    def is_enabled(options: QueueOptions) -> bool:
        return read_filter(options.arguments, ADMISSION_FILTERS) is not None

    def configure(self, options: QueueOptions) -> None:
        self._filter = read_filter(options.arguments, ADMISSION_FILTERS)

    def admit(self, message: Message, options: PublishOptions, outcome: PublishOutcome) -> i64:
        return ADMIT if self._matches(message) else HANDLED

    def admit_all(self, messages: list[Message]) -> list[Message] | None:
        return [message for message in messages if self._matches(message)]

    def _matches(self, message: Message) -> bool:
        return self._filter is None or self._filter.matches(message, self._scheduler.wall_ms())
