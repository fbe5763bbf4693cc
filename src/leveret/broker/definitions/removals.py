"""Removing queues, exchanges and bindings, with whatever goes with them.

A queue or exchange is unlisted at once, but its end may take several turns: it can have dead
letters on their way out, or very many bindings. The letters go first. Then its bindings and its
record go in one journal batch, so after a crash it is whole or gone. Until then its name cannot be
declared.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, final

from leveret.broker.binding import Binding, Destination
from leveret.broker.queue.ending import drop, end, has_messages_to_move
from leveret.broker.queue.features.parking_order import PARKED_QUEUE
from leveret.broker.queue.queue import Queue
from leveret.broker.routing.exchange import Exchange
from leveret.runtime.future import Future, NotYetError
from leveret.runtime.scheduler import Procedure

if TYPE_CHECKING:
    from leveret.broker.definitions.vhost import VirtualHost


@final
class Removals:
    def __init__(self, vhost: VirtualHost) -> None:
        self._vhost = vhost
        self.in_progress: dict[tuple[bool, str], Future] = {}  # By whether it is a queue, and name.
        self._ends: dict[Destination, Future] = {}
        self._sending: dict[Queue, None] = {}  # Those that wait for their dead letters to leave.

    def require_gone(self, is_queue: bool, name: str) -> None:
        ending = self.in_progress.get((is_queue, name)) if self.in_progress else None
        if ending is not None:
            raise NotYetError(ending)

    def remove(self, destination: Destination) -> Future:
        """Done when it is gone, and durably so."""
        self._unlist(destination)
        return self._start([destination], [])

    def unbind(self, binding: Binding) -> Future:
        doomed: list[Destination] = []
        commits: list[Future] = []
        self._drop(binding, doomed, commits)
        return self._start(doomed, commits)

    def abandon_dead_letters(self, name: str | None) -> None:
        """So that the deleted queue of that name ends now, or with None all."""
        for queue in list(self._sending):
            if name is None or (queue.name == name and queue.stored):
                del self._sending[queue]
                queue.backlog.wake_readers()

    def _start(self, doomed: list[Destination], commits: list[Future]) -> Future:
        return self._vhost.broker.scheduler.spawn(self._run(doomed, commits))

    def _run(self, doomed: list[Destination], commits: list[Future]) -> Procedure:
        journal = self._vhost.broker.store.journal
        per_turn = self._vhost.broker.limits.unbindings_per_turn
        dropped, holds_batch = 0, False
        while doomed:
            destination = doomed.pop()
            # The broker itself declares the parking queue, and cannot wait to.
            may_wait = destination.name != PARKED_QUEUE
            if may_wait and isinstance(destination, Queue) and has_messages_to_move(destination):
                is_alone = self._vhost.broker.peers is None  # Then parking is always possible.
                yield from self._send_letters(destination, destination.stored or is_alone)
            bindings = list(destination.inbound_bindings)
            if isinstance(destination, Exchange):
                bindings.extend(destination.bindings.values())
            while may_wait and len(bindings) > per_turn and not holds_batch:
                yield journal.held_open or Future(True)
                if journal.held_open is None:
                    journal.hold_batch_open()
                    holds_batch = True
            while bindings:
                self._drop(bindings.pop(), doomed, commits)
                dropped += 1
                if holds_batch and dropped % per_turn == 0:
                    yield None
            if isinstance(destination, Queue) and destination in self._sending:
                self._vhost.broker.scheduler.spawn(self._drop_when_sent(destination))
            elif isinstance(destination, Queue):
                drop(destination)
            elif isinstance(destination, Exchange) and destination.delay_queue is not None:
                drop(destination.delay_queue)
            if destination.stored and destination.id:  # Built-in exchanges have no record.
                commits[:] = [self._vhost.broker.record_store.remove(destination.id)]
            self._ends.pop(destination).resolve()
        if holds_batch:
            journal.release_batch()
        yield from commits

    def _send_letters(self, queue: Queue, to_the_end: bool) -> Procedure:
        """Wait until a deleted queue has sent its dead letters.

        Unless `to_the_end`, stop waiting as soon as one of them is stuck.
        """
        self._sending[queue] = None
        while queue in self._sending and has_messages_to_move(queue):
            if not to_the_end and queue.has_stuck_outgoing():
                return
            yield queue.backlog.next_progress()
        self._sending.pop(queue, None)

    def _drop_when_sent(self, queue: Queue) -> Procedure:
        """Drop a deleted transient queue once its letters have left. Its name is free already."""
        yield from self._send_letters(queue, True)
        drop(queue)

    def _note_ending(self, destination: Destination) -> None:
        """In a cluster, a temporary queue may come and go before its namesake has ended."""
        key = isinstance(destination, Queue), destination.name
        own = self._ends[destination] = Future()
        ending = self.in_progress[key] = self.in_progress.get(key, own).join(own)

        def forget() -> None:
            if self.in_progress.get(key) is ending:
                del self.in_progress[key]

        ending.then(forget)

    def _unlist(self, destination: Destination) -> None:
        vhost = self._vhost
        destination.deleted = True
        self._note_ending(destination)
        vhost.router.version += 1
        if not isinstance(destination, Queue):
            room = vhost.exchanges.pop(destination.name).delay_queue
            if room is not None:
                room.deleted = True
            return
        if vhost.reply_queues.pop(destination.name, None) is None:
            del vhost.queues[destination.name]
            vhost.broker.churn.queue_deleted += destination.remote is None
        if destination.exclusive_owner is not None:
            del destination.exclusive_owner.exclusive_queues[destination]
        end(destination)

    def _drop(self, binding: Binding, doomed: list[Destination], commits: list[Future]) -> None:
        source = binding.source
        if binding not in binding.destination.inbound_bindings:
            return  # It has gone with its other end.
        del binding.destination.inbound_bindings[binding], source.bindings[binding.identity()]
        source.matcher.remove(binding)
        self._vhost.router.version += 1
        if binding.is_stored():
            commits[:] = [self._vhost.broker.record_store.remove(binding.id)]
        if source.auto_delete and not source.bindings and not source.deleted:
            registry, room = self._vhost.broker.registry, source.delay_queue
            if registry is not None:
                registry.note_unused(self._vhost, source)
            elif self._vhost.broker.peers is not None:  # A node that is joining decides nothing.
                return
            elif room is not None and room.unreleased():
                room.open_keep_alive().is_unused = True
            else:
                self._unlist(source)
                doomed.append(source)
