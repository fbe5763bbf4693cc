"""Running totals of what happened to messages, under the names that RabbitMQ's API gives them."""

from typing import Final, final

from mypy_extensions import i64

COUNT_NAMES: Final = (
    "publish",
    "routed",
    "confirm",
    "return_unroutable",
    "drop_unroutable",
    "deliver",
    "deliver_no_ack",
    "get",
    "get_no_ack",
    "get_empty",
    "redeliver",
    "ack",
    "publish_confirm",
)
# The largest body in each of RabbitMQ's buckets. One more bucket has the rest.
BUCKET_BYTES: Final = [100, 1000, 10**4, 10**5, 10**6, 10**7, 5 * 10**7, 10**8]


@final
class Counts:
    """The totals of a queue or a session. A virtual host's are the sum of all its sessions'."""

    def __init__(self) -> None:
        self.publish: i64 = 0
        self.routed: i64 = 0  # One for each queue that a message entered.
        self.confirm: i64 = 0
        self.return_unroutable: i64 = 0
        self.drop_unroutable: i64 = 0
        self.deliver: i64 = 0
        self.deliver_no_ack: i64 = 0
        self.get: i64 = 0
        self.get_no_ack: i64 = 0
        self.get_empty: i64 = 0
        self.redeliver: i64 = 0
        self.ack: i64 = 0
        self.publish_confirm: i64 = 0  # The publishes that asked for a confirm.

    def count_delivery(self, pulled: bool, auto_ack: bool, redelivered: bool) -> None:
        if pulled and auto_ack:
            self.get_no_ack += 1
        elif pulled:
            self.get += 1
        elif auto_ack:
            self.deliver_no_ack += 1
        else:
            self.deliver += 1
        if redelivered:
            self.redeliver += 1

    def add(self, other: "Counts") -> None:
        self.publish += other.publish
        self.routed += other.routed
        self.confirm += other.confirm
        self.return_unroutable += other.return_unroutable
        self.drop_unroutable += other.drop_unroutable
        self.deliver += other.deliver
        self.deliver_no_ack += other.deliver_no_ack
        self.get += other.get
        self.get_no_ack += other.get_no_ack
        self.get_empty += other.get_empty
        self.redeliver += other.redeliver
        self.ack += other.ack
        self.publish_confirm += other.publish_confirm

    def values(self) -> tuple[int, ...]:
        """Return the totals in the order of `COUNT_NAMES`."""
        return (
            self.publish,
            self.routed,
            self.confirm,
            self.return_unroutable,
            self.drop_unroutable,
            self.deliver,
            self.deliver_no_ack,
            self.get,
            self.get_no_ack,
            self.get_empty,
            self.redeliver,
            self.ack,
            self.publish_confirm,
        )


@final
class BodySizes:
    """A histogram of the sizes of published bodies."""

    def __init__(self) -> None:
        self.total_bytes: i64 = 0
        # The first three buckets are fields, since counting in a list allocates.
        self._up_to_100: i64 = 0
        self._up_to_1000: i64 = 0
        self._up_to_10000: i64 = 0
        self._buckets = [0] * (len(BUCKET_BYTES) + 1)

    def add(self, size: i64) -> None:
        self.total_bytes += size
        if size <= 100:
            self._up_to_100 += 1
        elif size <= 1000:
            self._up_to_1000 += 1
        elif size <= 10000:
            self._up_to_10000 += 1
        else:
            bucket = 3
            while bucket < len(BUCKET_BYTES) and size > BUCKET_BYTES[bucket]:
                bucket += 1
            self._buckets[bucket] += 1

    def buckets(self) -> list[int]:
        return [self._up_to_100, self._up_to_1000, self._up_to_10000, *self._buckets[3:]]


@final
class ProtocolCounts:
    """The totals of one protocol's sessions."""

    def __init__(self) -> None:
        self.closed_sessions = Counts()
        self.body_sizes = BodySizes()
        self.errors: dict[str, int] = {}  # By the name of the protocol's code.

    def count_error(self, code: str) -> None:
        self.errors[code] = self.errors.get(code, 0) + 1


@final
class Churn:
    """How many connections, channels and queues have come and gone since the node started."""

    def __init__(self) -> None:
        self.connection_created = 0
        self.connection_closed = 0
        self.channel_created = 0
        self.channel_closed = 0
        self.queue_declared = 0
        self.queue_created = 0
        self.queue_deleted = 0
