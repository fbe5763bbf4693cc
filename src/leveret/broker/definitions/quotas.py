"""Puts the limits of users and virtual hosts on publishes, bytes and stored bytes into effect."""

from collections.abc import Callable
from functools import partial

from leveret.broker.context import BrokerContext
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.errors import precondition_failed
from leveret.broker.queue.queue import Queue
from leveret.broker.records import UserRecord, VhostRecord
from leveret.runtime.future import next_turn
from leveret.runtime.throttle import Throttle

_RATE_MAX = 1 << 50
_MEASURE_MS = 100
_QUEUES_PER_TURN = 1024
_QUEUES_PER_MS_OF_REST = 25  # This keeps measuring below a few percent of the node's time.
_QUEUES_MEASURED_AT_ONCE_MAX = 256


def require_valid_rates(record: UserRecord | VhostRecord) -> None:
    rates = {
        "max-publishes-per-second": record.publish_rate_max,
        "max-bytes-per-second": record.byte_rate_max,
    }
    for name, rate in rates.items():
        if rate == 0 or rate > _RATE_MAX:
            refusal = precondition_failed(f"'{name}' must be from 1 to {_RATE_MAX}, or -1 for none")
            if rate:
                raise refusal.because("too_large", max=_RATE_MAX).at(name)
            raise refusal.because("too_small", min=1).at(name)


class Quotas:
    """Follows the records of users and virtual hosts, and measures what limited ones store."""

    def __init__(self, context: BrokerContext, on_throttles_changed: Callable[[str, str], None]):
        """The callback gets "user" or "vhost", and the name of one that has or had a throttle."""
        self._context = context
        self._on_throttles_changed = on_throttles_changed
        self.measured: dict[VirtualHost, None] = {}  # Those with a limit on stored bytes.
        self.on_measured: list[Callable[[], None]] = []
        self._is_measuring = False

    def on_user_changed(self, name: str, record: UserRecord | None) -> None:
        self._set_rates("user", name, record)

    def on_vhost_changed(self, vhost: VirtualHost) -> None:
        self._set_rates("vhost", vhost.name, vhost.record)
        self._set_stored_limit(vhost, vhost.record.stored_bytes_max)

    def on_vhost_deleted(self, vhost: VirtualHost) -> None:
        self._set_rates("vhost", vhost.name, None)
        self._set_stored_limit(vhost, -1)

    def _set_rates(self, kind: str, name: str, record: UserRecord | VhostRecord | None) -> None:
        context, key = self._context, (kind, name)
        throttle = context.publish_throttles.get(key)
        if record is not None and max(record.publish_rate_max, record.byte_rate_max) > 0:
            if throttle is None:
                throttle = Throttle(context.scheduler, context.shared_buckets, f"{kind} {name}")
                context.publish_throttles[key] = throttle
                self._on_throttles_changed(kind, name)
            throttle.configure(float(record.publish_rate_max), float(record.byte_rate_max))
        elif throttle is not None:
            del context.publish_throttles[key]
            self._on_throttles_changed(kind, name)
            throttle.close()

    def _set_stored_limit(self, vhost: VirtualHost, limit: int) -> None:
        stored = vhost.stored_bytes
        stored.is_limited, stored.limit = limit >= 0, limit
        if limit < 0:
            self.measured.pop(vhost, None)
            stored.measure_if_cheap, stored.local, stored.by_peer = None, 0, {}
        elif vhost not in self.measured:
            self.measured[vhost] = None
            stored.measure_if_cheap = partial(_measure_if_cheap, vhost)
            _measure_if_cheap(vhost)
            if not self._is_measuring:
                self._is_measuring = True
                self._context.scheduler.spawn(self._keep_measuring())

    async def _keep_measuring(self) -> None:
        await next_turn()  # At a start, the queues are recovered after their virtual host.
        while self.measured and not self._context.stopping:
            queue_count = 0
            for vhost in list(self.measured):
                queue_count += len(vhost.queues) + len(vhost.exchanges)
                await _measure(vhost)
            for listener in self.on_measured:
                listener()
            rest_ms = max(_MEASURE_MS, queue_count // _QUEUES_PER_MS_OF_REST)
            await self._context.scheduler.sleep(rest_ms)
        self._is_measuring = False


def _is_cheap_to_measure(vhost: VirtualHost) -> bool:
    return len(vhost.queues) + len(vhost.exchanges) <= _QUEUES_MEASURED_AT_ONCE_MAX


def _measure_if_cheap(vhost: VirtualHost) -> None:
    if _is_cheap_to_measure(vhost):
        vhost.stored_bytes.local = _size_of(vhost.queues_and_delay_queues())


async def _measure(vhost: VirtualHost) -> None:
    """Add up the bytes in a virtual host's queues, over several turns.

    What arrives meanwhile may count twice, until the next measurement.
    """
    stored, queues = vhost.stored_bytes, vhost.queues_and_delay_queues()
    size = added = 0
    for start in range(0, len(queues), _QUEUES_PER_TURN):
        if start:
            before = stored.local
            await next_turn()
            added += max(stored.local - before, 0)
        size += _size_of(queues[start : start + _QUEUES_PER_TURN])
    stored.local = size + added
    await next_turn()


def _size_of(queues: list[Queue]) -> int:
    return sum(queue.stored_size() for queue in queues)
