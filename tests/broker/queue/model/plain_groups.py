"""Ordered groups with priorities, delays and retries, in the plainest way that could work."""

from dataclasses import dataclass

RETRY_MS = 100


@dataclass(eq=False)
class Item:
    number: int
    group: str | None
    priority: int
    deliveries: int = 0
    is_out: bool = False
    due_ms: int = 0


class PlainGroups:
    def __init__(self, priority_max, retries):
        self._priority_max = priority_max
        self._retries = retries
        self._now_ms = 0
        self.untried, self.retried = [], []  # Those that are out keep their place in these.
        self.delayed, self.failed = [], []

    def ready(self):
        return [item for item in self.retried + self.untried if not item.is_out]

    def publish(self, item, delay_ms):
        item.due_ms = self._now_ms + delay_ms
        (self.delayed if delay_ms else self.untried).append(item)

    def take(self):
        """Take the next item: by priority, then a retry first, then the oldest."""
        out = [item for item in self.untried if item.is_out]
        held = {item.group for item in out + self.retried + self.failed}
        free = [item for item in self.retried if not item.is_out]
        for item in self.untried:
            if not item.is_out and (item.group is None or item.group not in held):
                free.append(item)
                held.add(item.group)
        chosen = max(free, key=lambda item: min(item.priority, self._priority_max), default=None)
        if chosen:
            chosen.is_out = True
            chosen.deliveries += 1
        return chosen

    def remove(self, item):
        for items in (self.untried, self.retried, self.delayed, self.failed):
            if item in items:
                items.remove(item)

    def requeue(self, item):
        item.is_out = False
        if self._retries:
            self.remove(item)
            item.due_ms = self._now_ms + RETRY_MS * item.deliveries
            self.failed.append(item)

    def restart(self):
        for item in self.untried + self.retried:
            item.is_out = False

    def advance(self, duration_ms):
        self._now_ms += duration_ms
        for waiting, ready in ((self.delayed, self.untried), (self.failed, self.retried)):
            for item in sorted(waiting, key=lambda item: item.due_ms):
                if item.due_ms < self._now_ms:
                    waiting.remove(item)
                    ready.append(item)

    def purge(self):
        for item in self.ready() + self.delayed + self.failed:
            self.remove(item)
