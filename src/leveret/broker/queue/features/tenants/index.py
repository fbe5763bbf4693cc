"""The index of a queue's ready messages by priority and tenant, in limited memory."""

import heapq
from operator import attrgetter, itemgetter
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.context import BrokerContext
from leveret.broker.queue.features.tenants.rotation import Rotation
from leveret.broker.queue.features.tenants.tenant import Tenant
from leveret.broker.queue.priorities import Priorities

UNKNOWN_SIZE: Final = -1

_OUTDATED_RANKS_ALLOWED: Final = 64


@final
class TenantIndex:
    """Holds a `Rotation` for each priority, and finds the tenants that have the most."""

    def __init__(self, broker: BrokerContext, priorities: Priorities) -> None:
        self._budget = broker.group_index_budget
        self._share: i64 = broker.limits.group_index_bytes_share
        self._tenants_max: i64 = broker.limits.queue_tenants_max
        self._priorities = priorities
        self._by_key: dict[int, Rotation] = {}
        self.rotations: list[Rotation] = []  # From the highest priority.
        self.count: i64 = 0  # Of sort keys.
        self.tenant_count: i64 = 0
        self._serial: i64 = 0
        self._memory_bytes: i64 = 0
        # A heap of negated weights, kept only while a length limit asks for the heaviest tenant.
        # A tenant's weight is at most its `ranked_weight`. Items with another weight are outdated.
        self._ranks: list[tuple[int, int, Tenant]] | None = None
        self._bytes_per_message: i64 = 0

    def clear(self) -> None:
        self._by_key, self.rotations, self._ranks = {}, [], None
        self.count = self.tenant_count = 0
        self._charge(-self._memory_bytes)

    def has_room(self) -> bool:
        if self.tenant_count >= self._tenants_max:
            return False
        return self._memory_bytes < self._share or self._budget.has_room(0)

    def add_run(self, subqueue_key: i64, name: bytes, position: i64, count: i64, size: i64) -> None:
        """Index untried messages with consecutive positions, after the tenant's others."""
        tenant = self._open(subqueue_key, name)
        before = tenant.memory_bytes()
        tenant.add_run(position, count)
        self._count_added(tenant, count, size, before)

    def add_returned(self, subqueue_key: i64, name: bytes, sort_key: i64, size: i64) -> None:
        """Index a requeued message or a due retry."""
        tenant = self._open(subqueue_key, name)
        if not tenant.count or tenant.first() != sort_key:
            before = tenant.memory_bytes()
            tenant.add_returned(sort_key)
            self._count_added(tenant, 1, size, before)
        elif tenant.taken_out:
            tenant.taken_out -= 1
            tenant.size += size
            self._ranks = None

    def discount(self, subqueue_key: i64, name: bytes, size: i64) -> None:
        """Stop counting an indexed message that was taken out. Its sort key is skipped later."""
        rotation = self._by_key.get(subqueue_key)
        tenant = None if rotation is None else rotation.find(name)
        if tenant is not None and tenant.taken_out < tenant.count:
            tenant.taken_out += 1
            tenant.size -= size

    def remove_first(self, tenant: Tenant, size: i64) -> None:
        """Remove a tenant's first sort key, and the tenant if that was its last."""
        before = tenant.memory_bytes()
        tenant.remove_first()
        if size != UNKNOWN_SIZE:
            tenant.size -= size
        elif tenant.taken_out:
            tenant.taken_out -= 1
        else:
            tenant.size -= tenant.size // tenant.count
        tenant.count -= 1
        self.count -= 1
        if tenant.count:
            self._charge(tenant.memory_bytes() - before)
            return
        self._by_key[tenant.subqueue_key].remove(tenant)
        self.tenant_count -= 1
        self._charge(-before)
        self._drop_ranks_if_outdated()

    def tenants(self) -> list[Tenant]:
        tenants: list[Tenant] = []
        for rotation in self.rotations:
            tenants.extend(rotation.all())
        return tenants

    def most(self, count: int) -> tuple[int, list[tuple[bytes, int]]]:
        """Return how many tenants there are, and the names and counts of those with the most."""
        counts: dict[bytes, int] = {}
        for tenant in self.tenants():
            if tenant.count > tenant.taken_out:
                ready = int(tenant.count - tenant.taken_out)
                counts[tenant.name] = counts.get(tenant.name, 0) + ready
        return len(counts), heapq.nlargest(count, counts.items(), key=itemgetter(1))

    def weigh_by(self, bytes_per_message: i64) -> None:
        """Rank tenants by their bytes, or by this many for each message if that is more.

        With 0, only its messages count.
        """
        self._bytes_per_message, self._ranks = bytes_per_message, None

    def heaviest(self) -> Tenant | None:
        """Return the tenant that takes most of the queue's limit. Of equals, the earliest."""
        if self._ranks is None:
            self._ranks = [self._rank(tenant) for tenant in self.tenants()]
            heapq.heapify(self._ranks)
        ranks = self._ranks
        while ranks:
            negated, _, tenant = ranks[0]
            if not tenant.count or -negated != tenant.ranked_weight:
                heapq.heappop(ranks)
            elif self._weight(tenant) == tenant.ranked_weight:
                return tenant
            else:
                heapq.heapreplace(ranks, self._rank(tenant))
        return None

    def _open(self, subqueue_key: i64, name: bytes) -> Tenant:
        rotation = self._by_key.get(subqueue_key)
        if rotation is None:
            rotation = Rotation(subqueue_key, self._priorities.priority_of(subqueue_key))
            self._by_key[subqueue_key] = rotation
            self.rotations = sorted(self._by_key.values(), key=attrgetter("priority"), reverse=True)
        tenant = rotation.find(name)
        if tenant is None:
            self._serial += 1
            self.tenant_count += 1
            tenant = Tenant(name, subqueue_key, self._serial)
            rotation.add(tenant)
            self._charge(tenant.memory_bytes())
        return tenant

    def _count_added(self, tenant: Tenant, count: i64, size: i64, memory_before: i64) -> None:
        tenant.count += count
        tenant.size += size
        self.count += count
        self._charge(tenant.memory_bytes() - memory_before)
        if self._ranks is not None and self._weight(tenant) > tenant.ranked_weight:
            heapq.heappush(self._ranks, self._rank(tenant))
            self._drop_ranks_if_outdated()

    def _weight(self, tenant: Tenant) -> i64:
        ready = tenant.count - tenant.taken_out
        if not self._bytes_per_message:
            return ready
        return max(tenant.size, ready * self._bytes_per_message)

    def _rank(self, tenant: Tenant) -> tuple[int, int, Tenant]:
        tenant.ranked_weight = self._weight(tenant)
        return -int(tenant.ranked_weight), int(tenant.serial), tenant

    def _drop_ranks_if_outdated(self) -> None:
        ranks = self._ranks
        if ranks is not None and len(ranks) > 2 * self.tenant_count + _OUTDATED_RANKS_ALLOWED:
            self._ranks = None

    def _charge(self, size: i64) -> None:
        self._memory_bytes += size
        self._budget.used += size
