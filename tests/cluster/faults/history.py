"""What clients were told and given, and what must be true of it."""

from collections import defaultdict
from hashlib import blake2b

_LARGE_EVERY = 1000
_LARGE_BYTES = 1_100_000  # Such a body has a file of its own.


def body_of(queue, stream, number):
    """Return the body of a numbered message. A stream is one publisher's connection."""
    label = f"{queue} {stream} {number} ".encode()
    digest = blake2b(label).digest()
    is_large = int.from_bytes(digest[:4]) % _LARGE_EVERY == 0
    return label + digest * (_LARGE_BYTES // len(digest) if is_large else 2)


class History:
    """Every publish, confirm and delivery. A message is named by (queue, stream, number)."""

    def __init__(self):
        self.sent = set()
        self.confirmed = set()
        self.nacked = set()
        self.delivered = {}  # In the order of their first deliveries.
        self.repeats = 0
        self._invented = []

    def note_delivery(self, queue, body):
        try:
            _, stream, number, _ = body.split(b" ", 3)
            message = queue, stream.decode(), int(number)
        except ValueError:
            message = None
        if message not in self.sent or body != body_of(*message):
            self._invented.append((queue, body[:60]))
        elif message in self.delivered:
            self.repeats += 1
        else:
            self.delivered[message] = None

    def missing(self):
        return self.confirmed - set(self.delivered)

    def violations(self):
        """Return the broken promises. Call it once every queue has been drained."""
        if missing := self.missing():
            yield f"{len(missing)} confirmed messages are lost, such as {sorted(missing)[:5]}"
        if self._invented:
            yield f"{len(self._invented)} messages were never sent, such as {self._invented[:5]}"
        latest = defaultdict(int)
        for queue, stream, number in [key for key in self.delivered if key in self.confirmed]:
            if number < latest[queue, stream]:
                yield f"in {queue}, {latest[queue, stream]} of {stream} overtook {number}"
                return
            latest[queue, stream] = number
