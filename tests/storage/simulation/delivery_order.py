"""Checks that no message is delivered before it is due, or out of its group's order."""

from collections import defaultdict

from tests.storage.simulation.errors import require


class DeliveryOrder:
    def __init__(self, history):
        self._history = history
        self._groups = defaultdict(list)
        self._unjournaled = []  # Requeued copies that may not be in their retry subqueue yet.

    def on_publish(self, copy):
        if copy.group is not None:
            self._groups[copy.group].append(copy)

    def on_requeue(self, copy, now_ms):
        if copy.origin.retry_ms:
            copy.retry_at_ms = now_ms + copy.origin.retry_wait_ms(len(copy.deliveries))
            copy.began_waiting = None
            self._unjournaled.append(copy)

    def on_requeues_journaled(self):
        if self._unjournaled:
            moment = self._history.now()
            for copy in self._unjournaled:
                copy.began_waiting = moment
            self._unjournaled = []

    def on_crash(self, copies):
        """Forget the retry delays that were not yet durable."""
        self._unjournaled = []
        for copy in copies:
            if not self._history.is_durable(copy.began_waiting):
                copy.retry_at_ms, copy.began_waiting = 0, None

    def on_survivors(self, copies):
        self._groups.clear()
        for copy in copies:
            self.on_publish(copy)

    def check_group(self, copy):
        for other in self._groups.get(copy.group, ()):
            if other is not copy and other.is_surely_in_origin():
                require(not other.held, "two messages of a group are out", copy, other)
                require(not _goes_before(other, copy), "a group was reordered", copy, other)

    def check_due_order(self, copy, seen):
        """Check a delayed copy against `seen`, which its channel got from the same subqueue."""
        message = copy.message
        for other in seen:
            if (
                other.message.publisher == message.publisher
                and other.message.number > message.number
            ):
                is_late = message.due_ms <= other.message.due_ms
            else:  # A time in the past means now.
                due_ms = max(message.due_ms, self._history.processed_ms(copy.sent))
                is_late = due_ms < other.message.due_ms
            require(not is_late, "the order of due times was broken", copy, other)
        seen.append(copy)


def check_not_early(copy, delivery, now_ms):
    require(now_ms >= copy.message.due_ms, "a message came early", copy)
    require(now_ms >= copy.retry_at_ms, "a retry came early", copy)
    headers = delivery.properties.headers or {}
    require(not {"x-deliver-at", "x-deliver-after"} & set(headers), "a header was left on", copy)


def _goes_before(first, second):
    if first.deliveries:
        return True
    one, other = first.message, second.message
    return one.publisher == other.publisher and one.number < other.number and not one.delay_header
