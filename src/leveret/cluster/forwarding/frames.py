"""The frames between two nodes: a kind, the length of a tail, three numbers, and the tail.

Each node is both the ingress for its own clients and the home of its own queues. A queue is
named by its id plus its epoch, so that nothing meant for one leader reaches a later one.
"""

from typing import Final

HEADER_BYTES: Final = 29
TAIL_BYTES_MAX: Final = 16 << 20

# Says which frames a node understands. One that announces none has revision 0.
REVISION: Final = 1
REVISION_WITH_PASSED: Final = 1
REVISION_WITH_DELIVERED: Final = 1

# In either direction. A message is sent as the journal holds it. An empty tail repeats the last.
FILE: Final = 1  # size. The next message has this body.
PIECE: Final = 2  # The tail is part of that body.
# The last message will not be repeated. As a link's first frame: the sender's revision.
FORGET: Final = 3

# From the home.
REPLY: Final = 10  # question, two numbers
REFUSAL: Final = 11  # question, code; the detail
ANSWER: Final = 12  # batch, how many of its offers, code or 0; the detail
DELIVER: Final = 13  # feed, deadline, twice the messages remaining plus 1 if redelivered; a message
REVOKE: Final = 14  # feed
DELIVERED: Final = 15  # queue, subqueue, its first undelivered position. As a leader stops serving.

# From the ingress.
OFFER: Final = 20  # queue, batch, flags and wait; a message
CREDIT: Final = 21  # feed, bytes, prefetch
SETTLE: Final = 22  # feed, first tag, count and outcome
STAGE_OFFER: Final = 23  # transaction, queue, flags; a message
STAGE_SETTLE: Final = 24  # transaction, feed, tag and outcome
PASSED: Final = 25  # feed, the last tag that its client was given. If the queue counts deliveries.
# Questions. The first number names the question.
COUNT: Final = 30  # queue
PURGE: Final = 31  # queue
DELETE: Final = 32  # queue, conditions
CONSUME: Final = 33  # queue, flags; arguments. The question names the new feed too.
GET: Final = 34  # queue, feed
CANCEL: Final = 35  # feed, the last tag that its client was given
CLOSE: Final = 36  # feed, likewise
PAUSE: Final = 37  # feed, likewise. It has no credit then. The reply has the last tag used.
COMMIT: Final = 38  # transaction
ATTACH: Final = 39  # queue. Refused unless it is served there.
SYNC: Final = 40  # queue. Answered when all that came before is committed.

LOW_BITS: Final = 8  # Where a number holds two things, the flags or the outcome have these.
LOW_MASK: Final = (1 << LOW_BITS) - 1

WANTS_COMMIT: Final = 1
IS_MOVE: Final = 2
IS_OWED: Final = 4
IS_REPLICATED: Final = 32
HAS_WAIT: Final = 8  # Sent as a duration, since clocks differ.
HAS_WALL_TIME: Final = 128  # In place of a wait, the time of day at which it is due.
SPARES: Final = 16
IS_NEW: Final = 64  # If the home does not know the queue, that is no sign of a deletion.
# An offer that is owed has no wait, so the bit is free. Earlier releases ignore it.
FOLLOWS: Final = IS_OWED | 1 << LOW_BITS  # Refuse it if the offer before it was refused.

IS_EXCLUSIVE: Final = 1
IS_AT_WORK: Final = 2  # The consumer has not settled all that an earlier leader gave it.

IF_UNUSED: Final = 1
IF_EMPTY: Final = 2

MESSAGE_OVERHEAD: Final = 320  # What a message takes of a credit, beside its bytes.
