"""Pauses and resumes the deliveries of queues.

A pause is stored as a runtime parameter that is named by its queue's id. So every node has it, it
outlives a restart and a change of leader, and a later queue of the same name starts without it. The
parameter is the broker's own: it is not listed, exported or set as others are.
"""

from collections.abc import Container
from itertools import islice

import msgspec

from leveret.broker.access.users import User
from leveret.broker.context import BrokerContext, Pause
from leveret.broker.definitions.earlier_release import require_all_upgraded
from leveret.broker.definitions.parameters import Parameters
from leveret.broker.definitions.vhost import VirtualHost, vhost_of
from leveret.broker.errors import precondition_failed
from leveret.broker.events.actor import Actor
from leveret.broker.events.event import CHANGE, Event
from leveret.broker.queue.queue import Queue
from leveret.broker.records import ParameterRecord
from leveret.runtime.future import Future

PAUSE_COMPONENT = "paused-queue"

_LEFTOVERS_PER_REQUEST = 8


class _Value(msgspec.Struct):
    queue: str
    user: str
    since_ms: int


class Pauses:
    """The parameter component that keeps `paused_queues` and the queues up to date."""

    def __init__(
        self, context: BrokerContext, vhosts: dict[str, VirtualHost], parameters: Parameters
    ) -> None:
        self._context = context
        self._vhosts = vhosts
        self._parameters = parameters
        parameters.components[PAUSE_COMPONENT] = self

    def start(self) -> None:
        """Apply the pauses that have been recovered."""
        for vhost, component, name in list(self._parameters.by_key):
            if component == PAUSE_COMPONENT:
                self.on_changed(vhost, name)

    def pause(self, queue: Queue, actor: Actor) -> Future:
        """Stop a queue's deliveries on every node. Pausing it again changes nothing."""
        require_all_upgraded(self._context, "no queue can be paused")
        vhost = vhost_of(queue)
        value = _Value(queue.name, actor.user, self._context.scheduler.wall_ms())
        record = self._record_of(queue)
        if record is not None and queue.is_paused():
            return vhost.registry.put(record)  # The earlier request may not be durable yet.
        self._delete_leftovers(vhost)
        record = _new_record(queue, value)
        return self._emitting("queue.paused", queue, actor, vhost.registry.put(record))

    def resume(self, queue: Queue, actor: Actor) -> Future:
        """Let a queue deliver again, even if this node has not heard of its pause yet."""
        registry, no_pause = vhost_of(queue).registry, _new_record(queue, None)
        if queue.is_paused():
            return self._emitting("queue.resumed", queue, actor, registry.delete(no_pause))
        # Deleting what this node does not know would succeed without asking the cluster.
        return registry.put(no_pause).join(registry.delete(no_pause))

    def check(self, record: ParameterRecord, setter: User, vhosts: Container[str]) -> None:
        raise precondition_failed("a pause cannot be set as a parameter; pause the queue itself")

    def on_changed(self, vhost: str, name: str) -> None:
        if not name.isdecimal():  # Release 0.1 has let anyone store anything under this component.
            return
        queue_id, pauses = int(name), self._context.paused_queues
        pause = _read(self._parameters.get(vhost, PAUSE_COMPONENT, name))
        known = pauses.get(queue_id) or pause
        if known is None or known.vhost != vhost:
            return
        if pause is None:
            del pauses[queue_id]
        else:
            pauses[queue_id] = pause
        queue = _find(self._vhosts[vhost], known.queue, queue_id)
        if queue is not None:
            queue.update_throttle()
            queue.restart_idle_timer()

    def _record_of(self, queue: Queue) -> ParameterRecord | None:
        return self._parameters.get(queue.vhost.name, PAUSE_COMPONENT, str(queue.id))

    def _emitting(self, action: str, queue: Queue, actor: Actor, change: Future) -> Future:
        event = Event(action, actor, queue.vhost.name, queue.name, CHANGE)
        self._context.events.emit_after(vhost_of(queue).registry.in_effect(change), [event])
        return change

    def _delete_leftovers(self, vhost: VirtualHost) -> None:
        """Delete a few pauses of queues that are gone, so that those never add up."""
        leftovers = (
            self._parameters.get(vhost.name, PAUSE_COMPONENT, str(queue_id))
            for queue_id, pause in list(self._context.paused_queues.items())
            if pause.vhost == vhost.name and _find(vhost, pause.queue, queue_id) is None
        )
        for record in islice(filter(None, leftovers), _LEFTOVERS_PER_REQUEST):
            vhost.registry.delete(record)


def _new_record(queue: Queue, value: _Value | None) -> ParameterRecord:
    encoded = msgspec.json.encode(value)
    return ParameterRecord(0, queue.vhost.name, PAUSE_COMPONENT, str(queue.id), encoded, "")


def _read(record: ParameterRecord | None) -> Pause | None:
    if record is None:
        return None
    try:
        value = msgspec.json.decode(record.value_json, type=_Value)
    except msgspec.DecodeError:
        return None
    return Pause(record.vhost, value.queue, value.user, value.since_ms)


def _find(vhost: VirtualHost, name: str, queue_id: int) -> Queue | None:
    """Look a queue up by its id. It may have been renamed after a restore of etcd."""
    queue = vhost.queues.get(name)
    if queue is not None and queue.id == queue_id:
        return queue
    return next((queue for queue in vhost.queues.values() if queue.id == queue_id), None)
