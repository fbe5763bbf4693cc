"""The errors for a message that the broker does not take, in the shapes that RabbitMQ has."""

from leveret.broker.errors import RefusalError
from leveret.broker.queue.queue import Queue
from leveret.message.amqp10.types import Symbol
from leveret.protocols.amqp10 import errors
from leveret.protocols.amqp10.errors import AmqpError, as_amqp_error


def message_refusal(failure: Exception) -> AmqpError:
    """Return the error for a message that is malformed, or that the broker's checks refuse."""
    if not isinstance(failure, RefusalError):
        return AmqpError(errors.DECODE_ERROR, str(failure))
    if failure.field == "properties.user_id":
        return AmqpError(errors.UNAUTHORIZED_ACCESS, failure.detail)
    return as_amqp_error(failure)


def local_refusal(queues: list[Queue], size: int) -> AmqpError:
    """Return the error for a message of that size that one of its queues has just refused."""
    vhost = queues[0].vhost
    if not vhost.stored_bytes.has_room_for(size):
        detail = f"the virtual host has reached its max-stored-bytes of {vhost.stored_bytes.limit}"
        return AmqpError(errors.RESOURCE_LIMIT_EXCEEDED, detail, {"reason": Symbol("maxlen")})
    down = [queue for queue in queues if queue.is_sealed() or not queue.backend.is_reachable()]
    full = [queue for queue in queues if queue.backend.would_refuse(size)]
    return queue_refusal(full or down or queues, is_full=bool(full) or not down)


def queue_refusal(queues: list[Queue], is_full: bool) -> AmqpError:
    """Return the error for a refusal by one of the queues. It is named if there is no doubt."""
    if is_full:
        queues = [queue for queue in queues if queue.options.is_limited()] or queues
    info: dict[str, object] = {"reason": Symbol("maxlen" if is_full else "unavailable")}
    subject = "a queue"
    if len(queues) == 1:
        name = queues[0].name.encode(errors="replace").decode()
        subject, info = f"queue '{name}'", {"queue": name, **info}
    if is_full:
        return AmqpError(errors.RESOURCE_LIMIT_EXCEEDED, f"{subject} exceeded maximum length", info)
    return AmqpError(errors.PRECONDITION_FAILED, f"{subject} is unavailable", info)
