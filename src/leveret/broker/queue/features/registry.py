"""The list of queue features, and the order in which they are called.

At every hook, a queue calls the features that it has in the order of `FEATURES`.

A publish:
    1. `admit`, until one refuses or handles the message.
    2. The message is stored. If it is ready and not delayed, `on_enqueued`.
    3. `on_published`.

An update, which follows any change, and is how a feature's timer takes effect:
    1. `run`.
    2. While a consumer has credit: `Selector.take_next`, the first match of its filter or the
       queue's head, and the delivery.
    3. `after_delivery`.

A message that has been taken ends in one of `on_removed`, `on_returned` and `on_moved`.
"""

from typing import Final

from leveret.broker.arguments import Arguments, require_same_arguments
from leveret.broker.queue.feature import Feature
from leveret.broker.queue.features.admission_filter import AdmissionFilter
from leveret.broker.queue.features.auto_delete import AutoDelete
from leveret.broker.queue.features.deduplication import Deduplication
from leveret.broker.queue.features.deferred_drops import DeferredDrops
from leveret.broker.queue.features.delays import Delays
from leveret.broker.queue.features.expiry import Expiry
from leveret.broker.queue.features.filtering import Filtering
from leveret.broker.queue.features.groups import Groups
from leveret.broker.queue.features.history import History
from leveret.broker.queue.features.length_limit import LengthLimit
from leveret.broker.queue.features.tenants.fair_delivery import FairDelivery
from leveret.broker.queue.moves.dead_letterer import DeadLetterer
from leveret.broker.queue.moves.mover import Mover
from leveret.broker.queue.options import (
    COMPARED_ARGUMENTS,
    CONVERTED_FROM,
    IGNORED_ARGUMENTS,
    QueueOptions,
)
from leveret.broker.queue.stream_options import STREAM_ARGUMENTS
from leveret.message.table import Fields, encode_value, split_table

FEATURES: Final[list[type[Feature]]] = [
    DeadLetterer,  # First, since the others stop while too many moves wait.
    Mover,
    Groups,  # Before `Delays`, whose retries must not move until their groups are known.
    FairDelivery,
    Delays,
    DeferredDrops,  # Before the two features whose drops it defers.
    Expiry,  # Before `LengthLimit`, so that no live message is dropped for an expired one.
    Filtering,
    AdmissionFilter,  # Before the others that admit, which must not see what it keeps out.
    Deduplication,  # Before `LengthLimit`, so that a full queue still confirms a duplicate.
    LengthLimit,
    History,
    AutoDelete,  # Last, since it may delete the queue.
]

_CLASSIC: Final[Fields] = {"x-queue-type": encode_value("classic")}
_QUORUM: Final = encode_value("quorum")
_STREAM: Final = encode_value("stream")
_ONLY_FOR_CLASSIC: Final = ("x-max-priority",)  # RabbitMQ refuses these for a quorum queue.


def order_of(feature: Feature) -> int:
    for index, feature_class in enumerate(FEATURES):
        if isinstance(feature, feature_class):
            return index
    raise AssertionError(f"{type(feature).__name__} is not registered")


def parse_options(arguments: Arguments) -> QueueOptions:
    """Return the options for a declare, and refuse arguments that any feature finds invalid."""
    options = QueueOptions(arguments)
    for feature_class in FEATURES:
        feature_class.is_enabled(options)
    return options


def known_arguments() -> tuple[str, ...]:
    names = ("x-queue-type", CONVERTED_FROM, *STREAM_ARGUMENTS, *IGNORED_ARGUMENTS)
    return (*names, *_compared_arguments())


def require_same_options(subject: str, received: bytes, current: bytes) -> None:
    """Refuse a redeclare whose arguments ask for a different queue.

    A queue that was converted to a quorum queue may be declared as either type.
    """
    if received == current:
        return
    new, old = split_table(received), split_table(current)
    if CONVERTED_FROM in old:
        if new.get("x-queue-type", b"") == _QUORUM:
            new = {name: old[name] for name in _ONLY_FOR_CLASSIC if name in old} | new
        elif (_CLASSIC | new)["x-queue-type"] == _CLASSIC["x-queue-type"]:
            old |= _CLASSIC
    require_same_arguments(subject, ["x-queue-type"], _CLASSIC | new, _CLASSIC | old)
    require_same_arguments(subject, _compared_arguments(), new, old)
    if old.get("x-queue-type", b"") == _STREAM:
        require_same_arguments(subject, STREAM_ARGUMENTS, new, old)


def _compared_arguments() -> list[str]:
    names = list(COMPARED_ARGUMENTS)
    return [*names, *[name for feature_class in FEATURES for name in feature_class.ARGUMENTS]]
