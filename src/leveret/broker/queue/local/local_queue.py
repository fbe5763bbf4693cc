"""`LocalQueue`, the backend of a queue whose messages are on this node.

A publish only stores the message and marks the queue as changed. The dispatcher calls `update`
later in the turn, which runs the features and delivers. `features/registry.py` gives the order.
"""

import logging
from functools import partial
from typing import Final, TypeVar

from mypy_extensions import i64

from leveret.broker.discards import PURGED
from leveret.broker.errors import access_refused, not_found
from leveret.broker.events.actor import Actor
from leveret.broker.queue.backend import Removed
from leveret.broker.queue.consumers import Consumer
from leveret.broker.queue.feature import ADMIT, REFUSE, Feature
from leveret.broker.queue.features.auto_delete import AutoDelete
from leveret.broker.queue.features.deduplication import Deduplication
from leveret.broker.queue.features.expiry_exemption import restore_exemption
from leveret.broker.queue.features.registry import FEATURES
from leveret.broker.queue.leadership import barrier, holds_leader_lease, lagging_commit
from leveret.broker.queue.lifecycle import RUNNING, QueueEvent, QueueState
from leveret.broker.queue.local import delivery, filtered_delivery
from leveret.broker.queue.local.feature_host import FeatureHost
from leveret.broker.queue.local.purging import RecordedPurge
from leveret.broker.queue.moves.mover import has_stored_moves
from leveret.broker.queue.options import QueueOptions
from leveret.broker.queue.publishing import TARGET_DOWN, TARGET_FULL, PublishOptions, PublishOutcome
from leveret.broker.queue.queue import Queue
from leveret.broker.queue.queue_events import emit_for_queue
from leveret.message.headers import EXPIRED, MAXLEN
from leveret.message.message import NO_TTL, Message
from leveret.runtime.future import Future, do_nothing
from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import QueueEntry
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.stored_state import has_stored_state
from leveret.storage.subqueue_keys import (
    DELAYED_SUBQUEUES,
    RETRY_SUBQUEUE,
    can_pack_location,
)

_log: Final = logging.getLogger("leveret.queue")

_GET_WAIT_MS_MAX: Final = 1000  # How long a get waits for the delivery rate.

_F = TypeVar("_F", bound=Feature)


class LocalQueue(FeatureHost):
    """Serves a queue from one backlog, as its only node or for one epoch as its leader."""

    def __init__(self, queue: Queue, backlog: Backlog) -> None:
        super().__init__(queue, backlog)
        self.disk_space = self.broker.store.space
        self.stored_bytes = self.vhost.stored_bytes
        self.active_moves: list[Future] = []  # The moves and purges that are under way.

    # Starting and stopping

    async def preload(self) -> None:
        """Read what `start` would otherwise block for. Afterwards call `start` or `close`."""
        if self.effective_options(self.queue.options).deduplicates:
            await self.add_feature(Deduplication(self)).load()

    def start(self) -> None:
        """Take over as the queue's backend.

        Apply policies first, or recovery drops data that only a policy retains.
        """
        backlog = self.backlog
        backlog.on_progress = self._on_read_ended
        if self.options.priority_max or any(
            subqueue.is_deliverable and subqueue is not self.main_subqueue
            for subqueue in backlog.subqueues.values()
        ):
            self.open_order()
        if any(key in backlog.subqueues for key in DELAYED_SUBQUEUES):
            self.open_delays().request_check()
        if has_stored_moves(backlog):
            self.open_mover()
        self.queue.switch_backend(self, backlog)
        if has_stored_state(backlog):
            self.queue.open_stored_state()
            restore_exemption(self.queue)
        if backlog.ready:  # Recovered messages may have deadlines.
            self.on_ready(0)

    def close(self) -> None:
        self.remove_features(list(self.features.all))
        if self.queue.backend is self:
            self.backlog.on_progress = do_nothing
            self.backlog.wake_readers()

    def effective_options(self, options: QueueOptions) -> QueueOptions:
        """Return the options that this queue can honour."""
        has_keys = options.has_groups or options.deduplicates or options.fair_by is not None
        if has_keys and not all(can_pack_location(key) for key in self.backlog.subqueues):
            return options.without_message_keys()  # A repair has made it from a parking queue.
        if options.fair_by is not None and self.is_mqtt_session():
            return options.without_fair_delivery()  # MQTT promises the order of each topic.
        return options

    def on_options_changed(self, options: QueueOptions) -> None:
        if self.queue.deleted:
            return
        options = self.options = self.effective_options(options)
        self.ttl_ms = NO_TTL if options.message_ttl_ms is None else options.message_ttl_ms
        for feature_class in FEATURES:
            self._configure_feature(feature_class)
        if options.history is None:
            self.broker.store.histories.clear(self.backlog)
        self.restart_idle_timer()
        self._retry_outgoing()
        if self.backlog.ready or self.delays is not None:
            self.mark_changed()

    def on_state_changed(self) -> None:
        if self.queue.deleted:
            kept: list[Feature | None] = [self.dead_letterer, self.mover, self.delays]
            self.remove_features([feature for feature in self.features.all if feature not in kept])
        if self.is_deleting_or_deleted():
            self._retry_outgoing()  # What is stuck may be parked now.
        elif self.queue.state is not QueueState.DAMAGED:
            self.wake()

    def wake(self) -> None:
        """Go on with whatever has been waiting, such as for a commit."""
        self.mark_changed()
        self.backlog.wake_readers()

    def _configure_feature(self, feature_class: type[Feature]) -> None:
        feature = self.features.find(feature_class)
        if feature_class.is_enabled(self.options):
            (feature or self.add_feature(feature_class(self))).configure(self.options)
        elif not feature_class.IS_ON_DEMAND:
            if feature is not None:
                self.remove_features([feature])
            feature_class.discard_stored_state(self.backlog)

    def _retry_outgoing(self) -> None:
        if self.mover is not None:
            self.mover.retry_now()

    def _on_read_ended(self) -> None:
        self.mark_changed()
        if self.expiry is not None:
            self.expiry.request_sweep()
        if self.delays is not None:
            self.delays.request_check()

    # Publishing

    def publish(
        self, message: Message, options: PublishOptions, outcome: PublishOutcome
    ) -> str | None:
        if self.is_sealed_for(options):
            return TARGET_DOWN
        if self.stored_bytes.is_limited and not self.stored_bytes.admit(message.size(), options):
            return TARGET_FULL
        if self.has_features:
            for feature in self.features.admit:
                verdict = feature.admit(message, options, outcome)
                if verdict != ADMIT:
                    return TARGET_FULL if verdict == REFUSE else None
        if options.due is not None and self._must_delay(
            options.due.on_broker_clock(self.scheduler)
        ):
            entry = self.open_delays().add(message, options.due, self.scheduler.now_ms)
        else:
            entry = self.push(self.subqueue_for(message), message, 0)
            if entry.deadline_ms != NEVER and self.expiry is not None:
                self.expiry.expire_unless_delivered(entry, outcome)
        self.finish_publish(entry, options, outcome)
        return None

    def is_sealed_for(self, options: PublishOptions) -> bool:
        """Return whether the queue refuses such a publish, as it is down or about to be deleted."""
        return (
            self.queue.state is not RUNNING and self.queue.is_sealed() and not options.ignore_limits
        )

    def finish_publish(
        self, entry: QueueEntry, options: PublishOptions, outcome: PublishOutcome
    ) -> None:
        """Tell the sender what to wait for, and the features that the message is stored."""
        self.queue.counts.publish += 1
        if entry.durable and options.wants_commit:
            outcome.add_commit(self.backlog.committed())
        if self.backlog.replicator is not None:
            commit = lagging_commit(self.backlog)
            if commit is not None:
                outcome.add_pause(commit)
        if self.has_features:
            for feature in self.features.on_published:
                feature.on_published(entry, outcome)

    def _must_delay(self, due_ms: i64) -> bool:
        if due_ms > self.scheduler.now_ms:
            return True
        return self.delays is not None and self.delays.is_behind()  # It must not overtake those.

    def would_refuse(self, size: i64, *, is_move: bool = False) -> bool:
        if not is_move and not self.stored_bytes.has_room_for(size):
            return True
        return self.limit is not None and self.limit.refuses(1, size, None)

    def is_full_for(self, size: i64) -> bool:
        return self.limit is not None and self.limit.is_full_for(size)

    def may_refuse(self) -> bool:
        return len(self.features.admit) > 0 or self.stored_bytes.is_limited

    def has_room_for(self, messages: list[Message]) -> bool:
        for feature in self.features.admit:
            admitted = feature.admit_all(messages)
            if admitted is None:
                return False
            messages = admitted
        return self.stored_bytes.admit_all(messages)

    def dead_letter_refused(self, message: Message) -> bool:
        if not self.options.dead_letters_refused() or self.is_draining_to_delete():
            return False
        self.open_mover().send_later(self.open_dead_letterer().make_dead_letter(message, MAXLEN))
        return True

    def make_room(self, outcome: PublishOutcome | None) -> bool:
        expiry, is_damaged = self.expiry, self.backlog.damage is not None
        if expiry is not None and expiry.is_overdue() and self.can_dead_letter() and not is_damaged:
            expiry.sweep(delivery.WORK_PER_PUBLISH_MAX)
            self.mark_changed()
        return self.deliver_before_dropping(outcome)

    def deliver_before_dropping(self, outcome: PublishOutcome | None) -> bool:
        if self.queue.consumers.filters is not None:
            return filtered_delivery.deliver_before_dropping(self, outcome)
        return delivery.deliver_before_dropping(self, outcome)

    def has_delivered_all_committed(self) -> bool:
        return holds_leader_lease(self.backlog) and not self.is_changed

    # Due messages

    def can_release_due(self) -> bool:
        selector = self.features.selector
        return not self.queue.deleted and (selector is None or selector.has_recovered())

    def release_due(self, entry: QueueEntry, message: Message) -> i64:
        if entry.subqueue.key == RETRY_SUBQUEUE:  # It goes before those that have not been tried.
            subqueue = self.open_order().subqueue_for_due_retry(message)
        else:
            subqueue = self.subqueue_for(message)
        ready = self.push(subqueue, message, entry.deliveries)
        self.replace(entry, ready, message)
        if ready.deadline_ms != NEVER and self.expiry is not None:
            self.expiry.expire_unless_delivered(ready, None)
        return 0

    def flag_release_as_redelivered(self, entry: QueueEntry, message: Message) -> None:
        if entry.subqueue.key != RETRY_SUBQUEUE:  # A retry is flagged by its delivery count.
            self.flag_next_as_redelivered(message)

    def flag_next_as_redelivered(self, message: Message) -> None:
        subqueue = self.subqueue_for(message)
        subqueue.delivered_until = subqueue.next_position + 1

    def can_store_wall_clock_times(self) -> bool:
        # A leader on release 0.1 would never find a message with such a time due.
        return not (self.queue.is_replicated and self.scheduler.peer_clocks.may_be_outdated())

    # Consuming

    async def subscribe(self, consumer: Consumer) -> Consumer | None:
        queue = self.queue
        queue.require_undamaged()
        if queue.pending_delete is not None:
            await queue.pending_delete.wait()
            return None
        if not queue.consumers.admits(consumer.exclusive):
            raise access_refused(f"{queue.description()} in exclusive use")
        if consumer.filter is not None:
            filtered_delivery.require_filterable(self, consumer)
        queue.consumers.add(consumer)
        self.restart_idle_timer()
        return consumer

    def unsubscribe(self, consumer: Consumer) -> Future | None:
        queue = self.queue
        queue.consumers.remove(consumer)
        if not queue.auto_delete or queue.consumers.all or self.broker.stopping:
            self.restart_idle_timer()
            return None
        deletion = self.delete_as_unused()
        # The cancel stands, even if the deletion fails and must be tried again later.
        return None if deletion is None else self.scheduler.spawn(deletion.wait())

    async def get(self, consumer: Consumer) -> bool | None:
        self.restart_idle_timer()
        wait_ms = i64(0) if self.queue.throttle is None else self.queue.throttle.wait_ms()
        if wait_ms:
            return await self._await_turn_to_get(wait_ms)
        taken = self.take()
        if isinstance(taken, QueueEntry):
            delivery.deliver(self, taken, consumer, is_get=True)
            return True
        if taken is None:
            return False
        await taken.wait()
        return None

    async def _await_turn_to_get(self, wait_ms: i64) -> bool | None:
        """Answer that there is no message, unless the next one will soon be free for a get."""
        self.queue.require_undamaged()
        is_wanted = self.queue.consumers.next_with_credit() is not None
        if wait_ms > _GET_WAIT_MS_MAX or is_wanted or not self.backlog.ready:
            return False
        await self.scheduler.sleep(wait_ms)
        return None

    async def drain(self, consumer: Consumer) -> int | None:
        await consumer.until_drained()
        if self.queue.backend is not self:
            return None
        return 0 if filtered_delivery.has_no_match(self, consumer) else int(self.backlog.ready)

    def _has_more_for(self, consumer: Consumer) -> bool:
        """Return whether the dispatch that has just ended may have left a consumer a message."""
        if self.is_throttled():
            return False
        if self.wait_for_requeues() is not None or not holds_leader_lease(self.backlog):
            return True
        if not self.backlog.ready or filtered_delivery.has_no_match(self, consumer):
            return False
        return not consumer.credit() or not self._are_all_groups_busy()

    def _are_all_groups_busy(self) -> bool:
        """Return whether that is why the last attempt to take a ready message has failed."""
        selector = self.features.selector
        is_search_over = selector is not None and not selector.is_searching
        return is_search_over and self.has_room_for_moves(for_consumer=True)

    def take(self) -> QueueEntry | Future | None:
        """Take the next message without delivering it. It must be removed or put back.

        Return None if there is none, or a future after which to try again.
        """
        self.queue.require_undamaged()
        if self.limit is not None and self.limit.needs_trim():
            return self.limit.trimmed()
        if not holds_leader_lease(self.backlog):
            return self.backlog.next_progress()
        entry = delivery.take_next(self)
        if not self.backlog.ready:
            self.queue.consumers.set_saturated(False, self.scheduler.now_ms)
        if entry is not None:
            return entry
        requeues = self.wait_for_requeues()
        if requeues is not None or not self.backlog.ready:
            return requeues
        if self._are_all_groups_busy():
            return None
        self.mark_changed()
        return self.backlog.next_progress()

    def update(self, work_max: i64) -> i64:
        if self.queue.backend is not self:
            return 0
        if self.backlog.damage is not None:
            self._stop_for_damage()
            return 0
        features = self.features.all
        work: i64 = 0
        for feature in features:
            work += feature.run(work_max)
        if not self.queue.deleted and (self.limit is None or not self.limit.needs_trim()):
            if self.queue.consumers.filters is None:
                work += delivery.dispatch(self, work_max)
            else:
                work += filtered_delivery.dispatch(self, work_max)
        for feature in features:
            work += feature.after_delivery()
        if work >= work_max:
            self.mark_changed()
        elif self.queue.consumers.draining is not None:
            for consumer in list(self.queue.consumers.draining):
                if not self._has_more_for(consumer):
                    consumer.end_drain()
        if work and len(features):
            self.backlog.wake_readers()
        return work

    def _stop_for_damage(self) -> None:
        if self.queue.state is RUNNING:
            self.queue.transition(QueueEvent.FIND_DAMAGE)
            _log.error(
                "%r has stopped delivering: %s. Stop the broker and run 'leveret check --repair'.",
                self.description(),
                self.backlog.damage,
            )
        self.queue.consumers.cancel_all()
        if self.limit is not None:
            self.limit.release_waiters()

    # Managing

    async def count(self) -> tuple[int, int] | None:
        queue = self.queue
        if queue.down_reason is not None:
            queue.require_undamaged()
        if queue.pending_delete is None:
            self.restart_idle_timer()
        blocker = queue.pending_delete or self.wait_for_requeues()
        if blocker is not None:
            await blocker.wait()
            return None
        return self.backlog.ready, len(queue.consumers.all)

    async def purge(self, actor: Actor) -> Removed | None:
        blocker = self.active_moves[0] if self.active_moves else self.wait_for_requeues()
        if blocker is not None:
            await blocker.wait()
            return None
        ended = Future()
        self.active_moves.append(ended)
        purged = self.scheduler.spawn(self._purge(actor))  # It goes on if its client leaves.
        purged.then(partial(self.active_moves.remove, ended))
        purged.then(ended.resolve)
        return await purged

    async def _purge(self, actor: Actor) -> Removed | None:
        details: dict[str, object] = {
            "messages_ready": self.backlog.ready,
            "messages_delayed": self.delayed(),
        }
        count, is_complete, is_cut_short = 0, False, False
        if self.history is not None and self.history.is_recording():
            recorded = RecordedPurge(self)
            is_complete = await recorded.run()
            count, is_cut_short = recorded.count, self.broker.stopping and not is_complete
        is_served_here = self.queue.backend is self and not is_cut_short
        if is_served_here and not (is_complete and (self.backlog.ready or self.delayed())):
            count += self.purge_now()
        if count or is_served_here:
            emit_for_queue("queue.purged", actor, self.queue, count, details)
        if is_cut_short:
            raise not_found(f"the broker has stopped during the purge of {self.description()}")
        if not is_served_here:
            return None  # The next leader purges the rest.
        return count, barrier(self.backlog) if self.queue.stored else None

    def purge_now(self) -> int:
        """Discard the ready and the delayed messages, and return how many there were."""
        count = self.backlog.ready + self.delayed()
        self.queue.discards().count(PURGED, count)
        for subqueue in self.backlog.subqueues.values():
            if subqueue.ready and subqueue.is_deliverable:
                subqueue.purge()
        if self.delays is not None:
            self.delays.purge()
        for feature in self.features.all:
            feature.on_purged()
        self.loops = None
        self.backlog.damage = None
        self.queue.transition(QueueEvent.CLEAR_DAMAGE)
        self.mark_changed()
        return count

    async def delete(
        self, actor: Actor, *, if_unused: bool, if_empty: bool, seal: bool
    ) -> Removed | None:
        queue = self.queue
        blocker = queue.pending_delete or self.wait_for_requeues()
        if blocker is not None:
            await blocker.wait()
            return None
        count = self.backlog.ready + self.delayed()
        return count, queue.vhost.delete_queue(
            queue, actor, if_unused=if_unused, if_empty=if_empty, seal=seal
        )

    def delete_as_unused(self) -> Future | None:
        """Delete an auto-delete queue, unless a message that is not yet due keeps it alive."""
        will_retry = self.options.backoff is not None and self.requeuing_count() > 0
        if not self.delayed() and not will_retry:
            return self.vhost.delete_unused_queue(self.queue)
        self.delete_when_empty()
        self.restart_idle_timer()
        return None

    def delete_when_empty(self) -> None:
        (self.auto_delete or self.add_feature(AutoDelete(self))).delete_when_empty()

    def has_overdue_dead_letters(self) -> bool:
        has_target = self.options.has_dead_letter_target(EXPIRED)
        return has_target and self.expiry is not None and self.expiry.is_behind()

    def wait_for_requeues(self) -> Future | None:
        """Return what to wait for, if requeued messages are still missing from the ready count."""
        is_stalled = self.backlog.damage is not None or self.disk_space.is_critical
        return self.backlog.next_progress() if self.requeuing_count() and not is_stalled else None


def local_queue(queue: Queue) -> LocalQueue | None:
    """Return the backend of a queue, if this node has its messages."""
    backend = queue.backend
    return backend if isinstance(backend, LocalQueue) else None


def feature_of(queue: Queue, feature_class: type[_F]) -> _F | None:
    """Return a feature of a queue, if this node has its messages and the feature is on."""
    local = local_queue(queue)
    return None if local is None else local.features.find(feature_class)
