"""What fair delivery promises, with priorities, retries and a length limit."""

from dataclasses import dataclass

RETRY_MS = 100


@dataclass(eq=False)
class Item:
    number: int
    tenant: object
    priority: int
    is_persistent: bool
    deliveries: int = 0
    is_out: bool = False
    due_ms: int = 0


class PlainTenants:
    """Allows any order of turns in which nobody has two while another waits for one."""

    def __init__(self, priority_max, retries):
        self._priority_max = priority_max
        self._retries = retries
        self._now_ms = 0
        self.untried, self.retried, self.failed = [], [], []  # One that is out keeps its place.
        self._passed = {}  # For each waiting tenant, those that have had a turn since it did.

    def ready(self):
        return [item for item in self.retried + self.untried if not item.is_out]

    def lines(self):
        """Return the ready items of each priority and tenant, in order."""
        lines = {}
        for item in self.ready():
            lines.setdefault(self._line_of(item), []).append(item)
        return lines

    def take(self, number):
        """Take the item that the broker has chosen, and check that it was free to."""
        lines, item = self.lines(), self._find(number)
        line = self._line_of(item)
        assert line[0] == max(priority for priority, _ in lines)
        assert item is lines[line][0]
        self._passed = {other: self._passed.get(other, set()) for other in lines if other != line}
        for other, passed in self._passed.items():
            if other[0] == line[0]:
                assert line not in passed, f"{line} had two turns while {other} waited"
                passed.add(line)
        item.is_out = True
        item.deliveries += 1
        return item

    def drop(self, number):
        """Remove the item that a length limit has dropped, and check that it was the right one."""
        lines, item = self.lines(), self._find(number)
        line = lines[self._line_of(item)]
        assert item is line[0]
        assert len(line) == max(map(len, lines.values()))
        self.remove(item)

    def remove(self, item):
        for items in (self.untried, self.retried, self.failed):
            if item in items:
                items.remove(item)
        self._passed = {line: self._passed[line] for line in self._passed.keys() & self.lines()}

    def requeue(self, item):
        item.is_out = False
        if self._retries:
            self.remove(item)
            item.due_ms = self._now_ms + RETRY_MS * item.deliveries
            self.failed.append(item)

    def forget_turns(self):
        self._passed = {}

    def restart(self):
        self.forget_turns()
        for item in self.untried + self.retried + self.failed:
            item.is_out = False
            if not item.is_persistent:
                self.remove(item)

    def advance(self, duration_ms):
        self._now_ms += duration_ms
        for item in sorted(self.failed, key=lambda item: item.due_ms):
            if item.due_ms < self._now_ms:
                self.failed.remove(item)
                self.retried.append(item)

    def purge(self):
        for item in self.ready() + self.failed:
            self.remove(item)

    def _find(self, number):
        (item,) = [item for item in self.ready() if item.number == number]
        return item

    def _line_of(self, item):
        return min(item.priority, self._priority_max), item.tenant
