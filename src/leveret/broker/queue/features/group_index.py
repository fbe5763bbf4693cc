"""The index of a queue's ordered groups: which messages may go now, and which wait behind those.

The index knows a message only by its sort key, of which the lowest goes first.
"""

import heapq
from hashlib import blake2s
from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i64

from leveret.broker.limits import Budget
from leveret.broker.queue.features.tenants.rounds import Rounds
from leveret.broker.queue.features.tenants.tenant import tenant_name
from leveret.broker.queue.message_keys import key_in_header
from leveret.message.message import GROUP_ID, Message

NO_MESSAGE: Final = -1

# The memory that each part of the index is charged for.
_SORT_KEY_BYTES: Final = 12
_GROUP_BYTES: Final = 288
_UNGROUPED_BYTES: Final = 48

_KEY_BYTES_MAX: Final = 32


@final
class Group:
    """The sort keys of one group's messages, in order."""

    def __init__(self, key: bytes, tenant: bytes | None) -> None:
        self.key = key
        self.tenant = tenant  # Whose turns it takes, with `x-fair-by`.
        self.holds: i64 = 0  # How many of its messages are taken or await a retry.
        self.first: i64 = NO_MESSAGE  # Of the message that may go now, or that is taken.
        self.later = vec[i64]()
        self.later_at: i64 = 0  # The index in `later` of the next message.

    def later_count(self) -> i64:
        return i64(len(self.later)) - self.later_at


@final
class GroupIndex:
    """The sort keys of one queue's ready messages, by group. Its memory is charged to a budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._groups: dict[bytes, Group] = {}
        self.deliverable: list[int] = []  # A heap of the sort keys that may go now.
        self._deliverable_groups: dict[int, Group] = {}  # Their groups, by sort key.
        self.behind: i64 = 0  # How many messages wait behind another of their group.
        self.size_bytes: i64 = 0
        self.fair_header = b""  # A change takes effect with `clear`.
        self._rounds: Rounds | None = None

    def clear(self, held: list[Group]) -> None:
        """Forget all but these groups, and of them keep only the sort keys of taken messages."""
        self.deliverable, self._deliverable_groups, self.behind = [], {}, 0
        self._rounds = Rounds() if len(self.fair_header) else None
        self._groups = {group.key: group for group in held}
        for group in self._groups.values():
            group.later, group.later_at = vec[i64](), 0
        self._charge(_GROUP_BYTES * len(self._groups) - self.size_bytes)

    def count(self) -> i64:
        count = self.behind + len(self.deliverable)
        return count if self._rounds is None else count + self._rounds.held_back

    def tenant_of(self, message: Message) -> bytes | None:
        return None if self._rounds is None else tenant_name(message, self.fair_header)

    def group_of(self, message: Message) -> Group | None:
        key = key_in_header(message, GROUP_ID)
        if not len(key):
            return None
        if len(key) >= _KEY_BYTES_MAX:
            key = blake2s(key).digest()
        group = self._groups.get(key)
        if group is None:
            group = self._groups[key] = Group(key, self.tenant_of(message))
            self._charge(_GROUP_BYTES)
        return group

    def add_ungrouped(self, sort_key: i64, tenant: bytes | None) -> None:
        """Index a message of no group. Without a tenant, it waits for no turn."""
        self._offer(sort_key, tenant)
        self._charge(_UNGROUPED_BYTES)

    def add(self, sort_key: i64, group: Group) -> None:
        """Index a message, after the others of its group."""
        if group.first == NO_MESSAGE and not group.holds:
            group.first = sort_key
            self.make_deliverable(group)
        else:
            group.later = append(group.later, sort_key)
            self.behind += 1
            self._charge(_SORT_KEY_BYTES)

    def pop(self) -> Group | None:
        """Remove the lowest deliverable sort key, and return its group if it has one."""
        group = self._deliverable_groups.pop(heapq.heappop(self.deliverable), None)
        if group is None:
            self._charge(-_UNGROUPED_BYTES)
        rounds = self._rounds
        if rounds is not None and rounds.is_over(len(self.deliverable)):
            self._charge(-rounds.memory_bytes())
            self.deliverable.extend(rounds.begin_next())
            heapq.heapify(self.deliverable)
            self._charge(rounds.memory_bytes())
        return group

    def make_deliverable(self, group: Group) -> None:
        """Let the first message of a group go, or forget a group that has none."""
        if group.first == NO_MESSAGE:
            if not group.later_count():
                del self._groups[group.key]
                self._charge(-_GROUP_BYTES)
                return
            group.first = group.later[group.later_at]
            group.later_at += 1
            self.behind -= 1
            self._charge(-_SORT_KEY_BYTES)
            if group.later_at > group.later_count():
                group.later, group.later_at = group.later[group.later_at :], 0
        self._deliverable_groups[group.first] = group
        self._offer(group.first, group.tenant)

    def forecast(self, count: i64) -> list[int]:
        """Return the sort keys that would be delivered next if each were acknowledged at once."""
        deliverable = self.deliverable
        sort_keys: list[int] = []
        # A heap of sort keys, each with its index in `deliverable` or in its group's `later`.
        candidates: list[tuple[int, int, Group | None]] = [(deliverable[0], 0, None)]
        while candidates and len(sort_keys) < count:
            sort_key, index, group = heapq.heappop(candidates)
            sort_keys.append(sort_key)
            following: i64 = index + 1
            if group is None:
                for child in range(2 * index + 1, min(2 * index + 3, len(deliverable))):
                    heapq.heappush(candidates, (deliverable[child], child, None))
                group = self._deliverable_groups.get(sort_key)
                if group is not None:
                    following = group.later_at
            if group is not None and following < len(group.later):
                heapq.heappush(candidates, (group.later[following], following, group))
        if self._rounds is not None:
            return list(dict.fromkeys(sort_keys[: count >> 1] + self._rounds.forecast(count >> 1)))
        return sort_keys

    def _offer(self, sort_key: i64, tenant: bytes | None) -> None:
        """Make a message deliverable, now or when its tenant has its next turn."""
        rounds = self._rounds
        if rounds is not None and tenant is not None:
            before = rounds.memory_bytes()
            if not rounds.admit(sort_key, tenant):
                return
            self._charge(rounds.memory_bytes() - before)
        heapq.heappush(self.deliverable, sort_key)

    def _charge(self, size: i64) -> None:
        self.size_bytes += size
        self._budget.used += size
