"""The queues that a run can declare. A name always comes with the same arguments."""

from pika import spec

PARKED = "leveret.parked"
EXCHANGES = ("wide", "wider")  # Both fan out.
TTL_MS_MAX = 3000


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
        self.expels = self.ttl_ms is not None or (bounded and self.overflow != "reject-publish")
        self.counts_deliveries = self.quorum or self.delivery_limit is not None
        self.requeues_to_the_back = self.quorum and self.delivery_limit is None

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
# These take dead letters only.
SINKS = (
    QueueKind("dead"),
    QueueKind("narrow", max_length=4, overflow="reject-publish"),
    QueueKind(PARKED),
)
KINDS = {kind.name: kind for kind in ORIGINS + SINKS}
