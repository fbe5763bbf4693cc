"""A queue's range of message priorities, and the subqueue that stores each."""

from typing import Final, final

from mypy_extensions import i64

from leveret.message.hidden_fields import sections_offset
from leveret.message.message import NO_PRIORITY, Message
from leveret.storage.subqueue_keys import MAIN_SUBQUEUE

_AMQP10_DEFAULT: Final = 4  # Its clients leave the field out to say this.


@final
class Priorities:
    """The priorities from 0 to `highest`. A message that names none has `default`.

    A priority is the key of its subqueue, except that 0 and `default` swap keys. So messages
    without a priority are always in the main subqueue, and their queue needs no other.
    """

    def __init__(self, highest: i64, default: i64) -> None:
        self.highest = highest
        self.default = default

    def key_for(self, message: Message) -> i64:
        priority = message.priority
        if priority == NO_PRIORITY:
            if sections_offset(message.hidden_fields) == len(message.hidden_fields):
                return MAIN_SUBQUEUE
            priority = _AMQP10_DEFAULT
        # The swap is symmetric, so the same function maps a priority to its key.
        return self.priority_of(min(priority, self.highest))

    def priority_of(self, key: i64) -> i64:
        if key == MAIN_SUBQUEUE:
            return self.default
        if key == self.default:
            return 0
        return key


NO_PRIORITIES: Final = Priorities(0, 0)
QUORUM_PRIORITIES: Final = Priorities(31, 4)  # As in RabbitMQ 4.3.
