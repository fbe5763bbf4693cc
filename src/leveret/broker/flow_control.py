"""Makes publishers wait: for the disk, for an alarm to end, or for bindings to be up to date."""

from collections.abc import Callable
from typing import Final, final

from leveret.runtime.future import Future
from leveret.storage.store import Store

LOW_ON_DISK: Final = "low on disk"
LOW_ON_MEMORY: Final = "low on memory"


@final
class FlowControl:
    def __init__(self, store: Store, alarm_changed: Callable[[], None]) -> None:
        self._store = store
        self._alarm_changed = alarm_changed
        self.alarm: str | None = None
        self._low_on_memory = False
        self.local_alarm: str | None = None
        self._remote_alarm: str | None = None
        self.is_routing_paused = (
            False  # This node of a cluster may be missing bindings, and must not route.
        )
        self._trusts_queue_names = False
        self._changed: Future | None = None
        store.on_pressure = self._reassess

    def blocks_publishers(self) -> bool:
        return self.alarm is not None or self.is_routing_paused or self._store.is_congested()

    def allows_routing_by_queue_name(self) -> bool:
        """Whether a publish to a known queue through the default exchange may pass a hold."""
        return self._trusts_queue_names and self.alarm is None and not self._store.is_congested()

    def is_disk_behind(self) -> bool:
        """Moves between queues wait for this alone, not for an alarm: consumers depend on them."""
        return self._store.space.is_critical or self._store.is_congested()

    def next_change(self) -> Future:
        """Done when it is worth asking again."""
        if self._changed is None:
            self._changed = Future()
        return self._changed

    def set_low_on_memory(self, low: bool) -> None:
        self._low_on_memory = low
        self._reassess()

    def set_remote_alarm(self, alarm: str | None) -> None:
        """That of another node, which blocks publishers here too."""
        self._remote_alarm = alarm
        self._reassess()

    def set_routing_paused(self, is_held: bool, trusts_queue_names: bool) -> None:
        """Stop or resume routing, as `cluster.membership.hold` decides."""
        self.is_routing_paused, self._trusts_queue_names = is_held, trusts_queue_names
        self._reassess()

    def _reassess(self) -> None:
        alarm = LOW_ON_DISK if self._store.space.is_low else None
        if alarm is None and self._low_on_memory:
            alarm = LOW_ON_MEMORY
        self.local_alarm, alarm = alarm, alarm or self._remote_alarm
        if alarm != self.alarm:
            self.alarm = alarm
            self._alarm_changed()
        elif self.is_disk_behind():
            return
        changed, self._changed = self._changed, None
        if changed is not None:
            changed.resolve()
