"""What the copies of a queue say to each other. A link keeps their order, or is reset."""

from typing import Any

from msgspec import Struct

Cursors = dict[int, int]  # By subqueue: a copy has been sent all that is before this position.


class Operations(Struct, array_like=True):
    """Changes to a queue, which only a copy can read."""

    data: bytes
    files: dict[int, int] = {}  # The body files that they name: from id there to id here.
    shared: Any = None  # The messages that they have in common with those of other queues.
    clock_ahead_ms: int = 0  # Set by the receiver: what to subtract from their deadlines.


class Remainder(Struct, array_like=True):
    """What takes a copy from some cursors to the leader's exact state."""

    index: int
    operations: Operations
    live: bytes  # Which positions are not settled.


class _Message(Struct, array_like=True, tag=True):
    epoch: int


class _InSession(_Message):
    session: int  # A leader numbers its attempts to bring a follower in step.


# From a leader


class Hello(_InSession):
    inherited: int  # The index that the leader's copy had when the epoch began.
    revision: int  # Of the group, as the leader knows it.


class Part(_InSession):
    """Messages that the follower lacks."""

    operations: Operations
    is_deferred: bool  # A copy that is listed as in sync must change all at once.


class Final(_InSession):
    remainder: Remainder


class Entry(_InSession):
    previous: int
    index: int
    commit: int
    operations: Operations


# From a follower


class Ready(_InSession):
    copy_id: int
    cursors: Cursors


class Took(_InSession):
    """One part."""


class Ack(_InSession):
    copy_id: int
    index: int  # Synced up to here.


class Lost(_InSession):
    """The leader must begin again."""


class Fenced(_Message):
    """The epoch is the highest that the sender has seen."""


# From one that has no leader, or has not heard from it, and the answer


class Poll(_Message):
    pass


class LastListed(Struct, array_like=True):
    """The nodes that were listed as in sync at a revision, or may have been by the next."""

    revision: int
    nodes: set[str]


class Holding(Struct, array_like=True):
    """What a node has of a queue whose group is unproven."""

    index: int  # Of its longest copy, or -1.
    fence: int
    last_listed: LastListed | None


class Standing(_Message):
    index: int  # Of its copy that is listed as in sync, or -1.
    commit: int  # The highest index that it knows to be committed.
    has_leader: bool
    revision: int
    holding: Holding | None = None


FromLeader = Hello | Part | Final | Entry
FromFollower = Ready | Took | Ack | Lost
Message = FromLeader | FromFollower | Fenced | Poll | Standing
