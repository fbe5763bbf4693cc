"""Turns a classic queue into a quorum queue, in place.

The queue keeps its id, messages, bindings and consumers, and only its arguments change. They gain
`x-queue-type` and `x-converted-from`, so the record, a backup and an export all show that the
queue's former declarations are still valid. A conversion is never undone.
"""

from typing import Final

from leveret.broker.arguments import Arguments
from leveret.broker.definitions.policy import QUEUE_KEYS, options_under
from leveret.broker.definitions.vhost import vhost_of
from leveret.broker.errors import not_found, precondition_failed
from leveret.broker.queue.features.deduplication import Deduplication
from leveret.broker.queue.local.local_queue import feature_of
from leveret.broker.queue.options import CONVERTED_FROM, QueueOptions, usable_arguments
from leveret.broker.queue.parking import PARKED_QUEUE
from leveret.broker.queue.queue import Queue
from leveret.broker.records import QueueRecord
from leveret.message.table import encode_value, join_table, split_table

_MQTT_SESSION_PREFIX: Final = "mqtt-subscription-"
_KEYS_FOR_QUORUM_QUEUES: Final = ("delivery-limit", "dead-letter-strategy")


def why_immovable(queue: Queue) -> str:
    """Return why a queue can never be moved or converted, or the empty string."""
    if queue.exclusive_owner is not None:
        return "it is exclusive, and ends with its connection"
    if not queue.stored:
        return "it is not durable"
    if queue.name.startswith(_MQTT_SESSION_PREFIX):
        return "it belongs to an MQTT session"
    if queue.name == PARKED_QUEUE or queue.delayed_exchange is not None:
        return "it is the broker's own, and a cluster replicates it already"
    return ""


def require_replicable(queue: Queue, action: str) -> None:
    """Refuse an action, such as "move", unless the queue can be given replicas."""
    if queue.deleted:
        raise not_found(f"{queue.description()} has been deleted")
    cause = why_immovable(queue) if queue.pending_delete is None else "it is being deleted"
    if cause:
        raise precondition_failed(f"cannot {action} {queue.description()}: {cause}")
    queue.require_undamaged()


def require_convertible(queue: Queue, *, may_change_policy: bool) -> None:
    """Refuse to convert a queue that cannot be a quorum queue, or that would change its policy."""
    require_replicable(queue, "convert")
    subject = f"cannot convert {queue.description()}"
    if queue.stream is not None:
        raise precondition_failed(f"{subject}: it is a stream")
    if queue.auto_delete:
        raise precondition_failed(f"{subject}: a quorum queue cannot be auto-delete")
    before = {} if queue.policy is None else queue.policy.definition
    after = vhost_of(queue).policies.definition_for(queue.name, "quorum")
    changed = [
        key
        for key in QUEUE_KEYS
        if key not in _KEYS_FOR_QUORUM_QUEUES and before.get(key) != after.get(key)
    ]
    if changed and not may_change_policy:
        raise precondition_failed(
            f"{subject}: as a quorum queue its policies would differ in {', '.join(changed)};"
            " change the policies, or force the conversion"
        )


def converted_arguments(arguments: bytes) -> bytes:
    added = {"x-queue-type": encode_value("quorum"), CONVERTED_FROM: encode_value("classic")}
    return join_table(split_table(arguments) | added)


def is_converted(record: QueueRecord) -> bool:
    return CONVERTED_FROM in split_table(record.arguments)


def apply_conversion(queue: Queue, record: QueueRecord) -> None:
    """Store a converted queue's record on this node, and let the queue follow it."""
    vhost, arguments = vhost_of(queue), usable_arguments(record.arguments)
    vhost.context.record_store.write(record.id, record)
    queue.convert(arguments, QueueOptions(Arguments(arguments, queue.description())))
    policy = vhost.policies.effective_policy(queue)
    queue.configure(policy, options_under(policy, queue))


async def convert_on_single_node(queue: Queue, *, may_change_policy: bool) -> None:
    """Convert a queue once its transient messages are durable. A crash before leaves it classic."""
    require_convertible(queue, may_change_policy=may_change_policy)
    context = queue.vhost.context
    await context.store.convert_to_replica(queue.backlog)
    if (keys := feature_of(queue, Deduplication)) is not None:
        await keys.make_keys_durable()
    if context.stopping:
        raise precondition_failed(f"cannot convert {queue.description()}: the broker is stopping")
    if not queue.options.quorum:  # Otherwise another request has come first.
        require_convertible(queue, may_change_policy=may_change_policy)
        arguments = converted_arguments(queue.arguments)
        record = QueueRecord(
            queue.id, queue.vhost.name, queue.name, False, arguments, declared_by=queue.declared_by
        )
        apply_conversion(queue, record)
    await context.record_store.committed()
