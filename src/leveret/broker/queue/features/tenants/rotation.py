"""The order in which the tenants of one priority take their turns."""

from collections import OrderedDict
from itertools import islice
from typing import final

from mypy_extensions import i64

from leveret.broker.queue.features.tenants.tenant import Tenant


@final
class Rotation:
    """Tenants by name, from the one whose turn is next.

    A tenant that has had its turn goes to the back only when the next turn begins. So one that
    arrives meanwhile is ahead of it.
    """

    def __init__(self, subqueue_key: i64, priority: i64) -> None:
        self.subqueue_key = subqueue_key
        self.priority = priority
        self._tenants: OrderedDict[bytes, Tenant] = OrderedDict()
        self._served: Tenant | None = None
        # Those whose first message is not replicated yet, and so must not hold up the others.
        self._uncommitted: dict[bytes, Tenant] = {}
        self._committed_until: i64 = 0

    def find(self, name: bytes) -> Tenant | None:
        tenant = self._tenants.get(name)
        if tenant is None and self._uncommitted:
            return self._uncommitted.get(name)
        return tenant

    def all(self) -> list[Tenant]:
        return [*self._tenants.values(), *self._uncommitted.values()]

    def is_empty(self) -> bool:
        return not self._tenants and not self._uncommitted

    def add(self, tenant: Tenant) -> None:
        self._tenants[tenant.name] = tenant

    def remove(self, tenant: Tenant) -> None:
        if self._tenants.pop(tenant.name, None) is None:
            del self._uncommitted[tenant.name]
        if tenant is self._served:
            self._served = None

    def next(self, committed_until: i64) -> Tenant | None:
        """Return the tenant whose turn it is. `committed_until` must rise with each commit."""
        if self._served is not None:
            self._tenants.move_to_end(self._served.name)
            self._served = None
        if self._uncommitted and committed_until != self._committed_until:
            for tenant in reversed(list(self._uncommitted.values())):
                self._tenants[tenant.name] = tenant
                self._tenants.move_to_end(tenant.name, last=False)
            self._uncommitted = {}
        self._committed_until = committed_until
        return self._tenants[next(iter(self._tenants))] if self._tenants else None

    def end_turn(self, tenant: Tenant) -> None:
        self._served = tenant

    def wait_for_commit(self, tenant: Tenant) -> None:
        self._uncommitted[tenant.name] = self._tenants.pop(tenant.name)

    def forecast(self, count: i64) -> list[int]:
        """Return the sort keys of about the next `count` turns."""
        sort_keys: list[int] = []
        each = max(count // i64(len(self._tenants)), i64(1))
        for tenant in islice(self._tenants.values(), int(count)):
            tenant.forecast(each, sort_keys)
        return sort_keys
