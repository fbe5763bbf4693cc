"""The states of a queue, and the one table of the transitions between them.

A single node goes from NEW through RUNNING to DELETED. The states in between serve a cluster, where
a deletion takes time to agree on, and may fail or time out.
"""

from enum import Enum, auto
from typing import Final


class QueueState(Enum):
    """Where a queue stands in its life."""

    NEW = auto()  # It is waiting for its policies.
    RUNNING = auto()
    DAMAGED = auto()  # A read has found damage. It delivers nothing until a purge or a repair.
    DOWN = auto()  # Its messages were on a disk that this node no longer has.
    # While its deletion is being agreed on, it takes no consumer and makes no new dead letter.
    DELETING = auto()
    DELETING_SEALED = auto()  # It takes no message either, since it was found empty.
    # A deletion that has timed out may still go through, so what it relied on must stay true:
    DELETE_IN_DOUBT = auto()  # It takes no consumer.
    SEALED = auto()  # It takes no message.
    DELETED = auto()  # Only the dead letters that it has already made still move.


class QueueEvent(Enum):
    """What can change a queue's state."""

    START = auto()
    FIND_DAMAGE = auto()
    CLEAR_DAMAGE = auto()
    LOSE_DISK = auto()
    BEGIN_DELETE = auto()
    BEGIN_SEALED_DELETE = auto()
    DELETE_TIMED_OUT = auto()
    ABORT_DELETE = auto()
    UNSEAL = auto()
    DELETE = auto()


# For each event, the states that it changes. In any other state the event changes nothing.
TRANSITIONS: Final[dict[QueueEvent, dict[QueueState, QueueState]]] = {
    QueueEvent.START: {QueueState.NEW: QueueState.RUNNING},
    QueueEvent.FIND_DAMAGE: {QueueState.RUNNING: QueueState.DAMAGED},
    QueueEvent.CLEAR_DAMAGE: {QueueState.DAMAGED: QueueState.RUNNING},
    QueueEvent.LOSE_DISK: {
        state: QueueState.DOWN for state in list(QueueState) if state is not QueueState.DELETED
    },
    QueueEvent.BEGIN_DELETE: {
        QueueState.RUNNING: QueueState.DELETING,
        QueueState.DAMAGED: QueueState.DELETING,
        QueueState.SEALED: QueueState.DELETING_SEALED,
    },
    QueueEvent.BEGIN_SEALED_DELETE: {
        QueueState.RUNNING: QueueState.DELETING_SEALED,
        QueueState.DAMAGED: QueueState.DELETING_SEALED,
        QueueState.SEALED: QueueState.DELETING_SEALED,
    },
    QueueEvent.DELETE_TIMED_OUT: {QueueState.RUNNING: QueueState.DELETE_IN_DOUBT},
    QueueEvent.ABORT_DELETE: {
        QueueState.DELETING: QueueState.RUNNING,
        QueueState.DELETING_SEALED: QueueState.SEALED,
        QueueState.DELETE_IN_DOUBT: QueueState.RUNNING,
    },
    QueueEvent.UNSEAL: {QueueState.SEALED: QueueState.RUNNING},
    QueueEvent.DELETE: dict.fromkeys(list(QueueState), QueueState.DELETED),
}

# Compiled code compares with these much faster than with a member that it looks up.
RUNNING: Final = QueueState.RUNNING
_DOWN: Final = QueueState.DOWN
_DELETING: Final = QueueState.DELETING
_DELETING_SEALED: Final = QueueState.DELETING_SEALED
_SEALED: Final = QueueState.SEALED


def next_state(state: QueueState, event: QueueEvent) -> QueueState:
    return TRANSITIONS[event].get(state, state)


def refuses_messages(state: QueueState) -> bool:
    return state is _SEALED or state is _DELETING_SEALED or state is _DOWN


def is_draining_to_delete(state: QueueState) -> bool:
    """Return whether a queue is sending off its dead letters, and may make no new ones."""
    return state is _DELETING or state is _DELETING_SEALED
