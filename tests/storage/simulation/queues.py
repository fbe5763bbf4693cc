"""The queues that a run can declare. A name always comes with the same arguments."""

from pika import spec

PARKED = "leveret.parked"
EXCHANGES = ("wide", "wider")  # Both fan out.
DELAYED_EXCHANGE = "later"
POLICY_DRIVEN = "governed"  # Policies turn its features on and off.
TTL_MS_MAX = 3000
_RETRY_MS_MAX = 3000
HOUR_MS = 3_600_000  # Longer than any run.


class QueueKind:
    def __init__(self, name, durable=True, target=None, **arguments):
        self.name = name
        self.durable = durable
        self.target = target  # Where its dead letters go, unless they are parked.
        self.arguments = {f"x-{key.replace('_', '-')}": value for key, value in arguments.items()}
        if target:
            self.arguments |= {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": target}
        self.quorum = arguments.get("queue_type") == "quorum"
        self.priority_max = arguments.get("max_priority", 0)
        self.ttl_ms = arguments.get("message_ttl")
        self.delivery_limit = arguments.get("delivery_limit")
        self.overflow = arguments.get("overflow", "drop-head")
        self.refuses = self.overflow != "drop-head"
        bounded = "max_length" in arguments or "max_length_bytes" in arguments
        self.removes_messages = self.ttl_ms is not None or (
            bounded and self.overflow != "reject-publish"
        )
        self.is_policy_driven = name == POLICY_DRIVEN
        self.retry_ms = arguments.get("delayed_retry_min", 0)
        self.has_groups = arguments.get("message_groups", False)
        self.deduplicates = arguments.get("message_deduplication", self.is_policy_driven)
        self.cache_ttl_ms = arguments.get("cache_ttl")
        self.counts_deliveries = self.quorum or self.delivery_limit is not None or self.retry_ms
        self.requeues_to_the_back = self.quorum and not (
            self.delivery_limit is not None or self.retry_ms or self.has_groups
        )

    def priority_of(self, priority):
        """Return the priority at which the queue serves a message that names that one, or None."""
        if self.quorum and not self.has_groups:
            return 4 if priority is None else priority
        return min(priority or 0, self.priority_max)

    def retry_wait_ms(self, attempts):
        return min(self.retry_ms * attempts, _RETRY_MS_MAX)

    def declaration(self):
        return spec.Queue.Declare(queue=self.name, durable=self.durable, arguments=self.arguments)


ORIGINS = (
    QueueKind("plain"),
    QueueKind("rejecting", target="dead"),
    QueueKind("volatile", durable=False),
    QueueKind("ranked", target="dead", max_priority=3),
    QueueKind("quorum", queue_type="quorum"),
    QueueKind("quorum-limited", target="dead", queue_type="quorum", delivery_limit=2),
    QueueKind("limited", delivery_limit=1),
    QueueKind("expiring", target="dead", message_ttl=TTL_MS_MAX // 2),
    QueueKind("instant", target="dead", message_ttl=0),
    QueueKind("short", target="narrow", max_length=12),
    QueueKind("holding", target="narrow", max_length=8, dead_letter_strategy="at-least-once"),
    QueueKind("astray", target="nowhere", max_length_bytes=4000),
    QueueKind("leaky", message_ttl=TTL_MS_MAX, max_length=30),
    QueueKind("refusing", max_length=15, overflow="reject-publish"),
    QueueKind("diverting", target="dead", max_length=6, overflow="reject-publish-dlx"),
)
_RETRIES = {"delayed_retry_min": 1200, "delayed_retry_max": _RETRY_MS_MAX}
_QUICK_RETRIES = _RETRIES | {"delayed_retry_min": 5}
_GROUPS = {"message_groups": True}
_KEYS = {"message_deduplication": True}
FEATURED = (
    QueueKind("retrying", **_RETRIES),
    QueueKind("retrying-ranked", target="dead", max_priority=3, delivery_limit=2, **_QUICK_RETRIES),
    QueueKind("retrying-short", target="dead", max_length=10, message_ttl=900, **_RETRIES),
    QueueKind("grouped", **_GROUPS),
    QueueKind("grouped-retrying", **_GROUPS, **_RETRIES),
    QueueKind("grouped-ranked", target="dead", max_priority=3, **_GROUPS, **_QUICK_RETRIES),
    QueueKind("grouped-quorum", queue_type="quorum", **_GROUPS, **_KEYS),
    QueueKind("grouped-instant", target="dead", message_ttl=0, **_GROUPS),
    QueueKind("once", cache_ttl=HOUR_MS, **_KEYS),
    QueueKind(
        "once-refusing", max_length=15, overflow="reject-publish", cache_ttl=HOUR_MS, **_KEYS
    ),
    QueueKind("once-briefly", target="dead", cache_ttl=500, **_KEYS),
    QueueKind("unique", target="dead", **_KEYS),
    QueueKind("unique-retrying", max_priority=3, **_KEYS, **_QUICK_RETRIES),
    QueueKind("unique-quorum", target="dead", queue_type="quorum", **_KEYS),
    QueueKind("unique-volatile", durable=False, **_KEYS, **_GROUPS, **_RETRIES),
    QueueKind(
        "everything",
        target="dead",
        max_priority=3,
        max_length=25,
        message_ttl=TTL_MS_MAX,
        delivery_limit=3,
        cache_ttl=HOUR_MS,
        **_KEYS | _GROUPS | _QUICK_RETRIES,
    ),
    QueueKind(POLICY_DRIVEN, target="dead", max_priority=3),
)
# These take dead letters only.
DEAD_LETTER_QUEUES = (
    QueueKind("dead"),
    QueueKind("narrow", max_length=4, overflow="reject-publish"),
    QueueKind(PARKED),
)
KINDS = {kind.name: kind for kind in ORIGINS + FEATURED + DEAD_LETTER_QUEUES}
