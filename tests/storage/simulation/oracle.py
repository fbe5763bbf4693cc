"""Tracks every copy of every message by what clients see, and checks the broker's guarantees."""

from collections import defaultdict

from tests.storage.simulation.copies import Copy, key_of
from tests.storage.simulation.delivery_order import DeliveryOrder, check_not_early
from tests.storage.simulation.errors import require
from tests.storage.simulation.history import LONG_AGO, History, Moment
from tests.storage.simulation.keys import Keys
from tests.storage.simulation.queues import DEAD_LETTER_QUEUES, KINDS, PARKED
from tests.storage.simulation.topology import Topology

ACK, REJECT, REQUEUE = "ack", "reject", "requeue"


def _header(delivery, name, default=None):
    return (delivery.properties.headers or {}).get(name, default)


def _ordering_key(copy, delivery):
    """Return a key for the messages among which this delivery must keep its order, if any."""
    if delivery.queue != copy.origin.name or copy.may_be_out_of_order:
        return None
    if copy.message.delay_header:
        return None
    if copy.group:
        return copy.group, copy.message.publisher
    return (
        None
        if _was_retried(copy, delivery)
        else (delivery.queue, copy.message.publisher, _priority(copy))
    )


def _was_retried(copy, delivery):
    return copy.origin.retry_ms and _header(delivery, "x-delivery-count")


def _is_ranked(copy, delivery):
    """Return whether a drain must get this copy before all those of lower priority."""
    origin = copy.origin
    is_held_back = copy.message.delay_header or _was_retried(copy, delivery)
    if origin.quorum and delivery.redelivered:  # It may have been requeued, and then goes first.
        return False
    return not (is_held_back or origin.has_groups or origin.is_policy_driven)


def _priority(copy):
    return copy.origin.priority_of(copy.message.priority)


class Oracle:
    def __init__(self, clock):
        self._clock = clock
        self.history = History(clock)
        self.keys = Keys(self.history)
        self.order = DeliveryOrder(self.history)
        self.topology = Topology(self.history)
        self._copies = {}

    def copies_of(self, queue):
        return [copy for copy in self._copies.values() if copy.origin.name == queue]

    # What clients do

    def publish(self, message, queues, moment):
        copies = [Copy(message, KINDS[name], moment) for name in queues]
        self._copies.update({(message.number, copy.origin.name): copy for copy in copies})
        for copy in copies:
            self.keys.on_publish(copy, self._clock.ms)
            self.order.on_publish(copy)
        return copies

    def answer_publish(self, copies, moment, accepted):
        if accepted:
            self.history.promise(moment, any(copy.may_survive for copy in copies))
        for copy in copies:
            if copy.may_be_refused and not accepted:
                require(not copy.first_seen, "a refused message was delivered", copy)
                copy.settled, copy.was_refused = LONG_AGO, True
            copy.may_be_refused = False

    def settle(self, copy, outcome, moment):
        copy.held = False
        if copy.settled:  # Its queue was deleted.
            return
        in_origin = copy.place == copy.origin.name
        if outcome == REQUEUE:
            if in_origin:
                self.order.on_requeue(copy, int(self._clock.ms))
            if in_origin and copy.origin.requeues_to_the_back:
                copy.moving = copy.may_be_out_of_order = True
        elif outcome == REJECT and in_origin and copy.origin.target:
            copy.moving = copy.must_leave_origin = True
            copy.left = moment if moment.is_commit else None
        elif in_origin or copy.message.persistent:
            copy.settled = moment
        else:  # Nothing is written, so a commit-ok promises nothing.
            copy.settled = Moment(moment.number, moment.processed_before)

    def empty(self, queue, moment, deleted):
        """Record a purge or a delete, which may miss a copy that is being dead-lettered."""
        if deleted:
            self.keys.on_deletion(queue)
        for copy in self._copies.values():
            if copy.settled or (copy.held and not deleted):
                continue
            if copy.place != queue:
                copy.may_be_gone |= KINDS[queue] in DEAD_LETTER_QUEUES and copy.may_have_moved()
            elif copy.message.delay_header == "x-delay":  # It may still be in its exchange.
                copy.may_be_gone = True
            elif not copy.may_have_moved():
                copy.settled = moment
            else:
                copy.may_be_gone = True
                copy.must_leave_origin |= deleted or not copy.origin.requeues_to_the_back
                if deleted and not copy.left:
                    copy.left = moment

    def allow_loss(self, queue):
        """Record that auto-ack deliveries from a queue may have been lost on the way."""
        for copy in self._copies.values():
            copy.may_be_gone |= copy.place == queue or (
                KINDS[queue] in DEAD_LETTER_QUEUES and copy.may_have_moved()
            )

    # What clients see

    def deliver(self, delivery, now_ms, newest_seen):
        """Check and record a delivery. `newest_seen` belongs to the receiving channel."""
        copy, queue = self.identify(delivery, now_ms), delivery.queue
        self._check_available(copy, delivery)
        self._check_flag_and_count(copy, delivery)
        if not delivery.redelivered:
            self._check_order(copy, delivery, newest_seen)
        if queue == copy.origin.name:
            check_not_early(copy, delivery, now_ms)
            self.order.check_group(copy)
        moment = self.history.now()
        copy.place, copy.held, copy.moving = queue, True, False
        copy.first_seen.setdefault(queue, moment)
        if queue == copy.origin.name:
            copy.deliveries.append(moment)
        else:
            copy.left = copy.left or moment
        if delivery.auto_ack:
            self.settle(copy, ACK, self.history.now())
        return copy

    def identify(self, delivery, now_ms):
        copy = self._copies.get(key_of(delivery))
        require(copy, "a message was invented or came back", key_of(delivery), delivery.queue)
        message, origin, properties = copy.message, copy.origin, delivery.properties
        require(not copy.is_duplicate, "a duplicate was let in", copy)
        require(delivery.body == message.body, "a body is corrupt", copy)
        sent = message.properties()
        same = (properties.priority, properties.delivery_mode) == (
            sent.priority,
            sent.delivery_mode,
        )
        require(same, "properties are corrupt", copy)
        require(delivery.queue in (origin.name, origin.target, PARKED), "a message strayed", copy)
        if _header(delivery, "x-first-death-reason") == "expired":
            ttls = [ttl for ttl in (origin.ttl_ms, message.ttl_ms) if ttl is not None]
            began_ms = max(message.sent_ms, message.due_ms)
            require(ttls and began_ms + min(ttls) <= now_ms, "it expired early", copy)
        return copy

    def check_drained(self, deliveries, now_ms):
        """Check the deliveries of a drain, which are all that the running broker held."""
        found = self._index(deliveries, now_ms)
        for copy in self._copies.values():
            if copy in found:
                self._check_available(copy, found[copy])
                self._check_flag_and_count(copy, found[copy])
            else:
                require(not copy.must_exist(), "a message was lost without a crash", copy)
        self._copies = {}

    def check_recovered(self, deliveries, now_ms):
        """Check all the messages that a recovery found. From now on, none of them may be lost."""
        self.order.on_crash(self._copies.values())
        found = self._index(deliveries, now_ms)
        happened = defaultdict(dict)
        for copy in self._copies.values():
            self._forget_undone_deliveries(copy)
            if copy in found:
                self._check_survivor(copy, found[copy], happened)
            elif copy.must_survive:
                self._check_missing(copy, happened)
        for evidence in happened.values():
            require(len(evidence) == 1, "a change survived in part", evidence)
        self.keys.on_recovery(found)
        self._copies = {
            key: copy for key, copy in self._copies.items() if self._carry_over(copy, found)
        }
        self.order.on_survivors(self._copies.values())

    def _index(self, deliveries, now_ms):
        found, newest_seen, lowest_priority = {}, {}, {}
        for delivery in deliveries:
            copy = self.identify(delivery, now_ms)
            require(copy not in found, "a message was doubled", copy)
            found[copy] = delivery
            self._check_order(copy, delivery, newest_seen)
            if delivery.queue == copy.origin.name:
                check_not_early(copy, delivery, delivery.received_ms)
            if delivery.queue == copy.origin.name and _is_ranked(copy, delivery):
                lowest = lowest_priority.get(delivery.queue, 255)
                require(_priority(copy) <= lowest, "priorities are out of order", copy)
                lowest_priority[delivery.queue] = _priority(copy)
        return found

    def _check_available(self, copy, delivery):
        require(not copy.settled, "a settled message was delivered", copy)
        require(not copy.held, "a message was delivered twice at once", copy)
        require(
            copy.place in (copy.origin.name, delivery.queue), "a message is in two queues", copy
        )
        if delivery.queue == copy.origin.name:
            require(not copy.must_leave_origin, "a rejected or purged message was delivered", copy)
        else:
            moved = copy.place == delivery.queue or copy.may_have_moved()
            require(moved, "a message was dead-lettered without cause", copy)

    def _check_flag_and_count(self, copy, delivery):
        if delivery.queue in copy.first_seen:
            require(delivery.redelivered, "a redelivery is not flagged", copy, delivery.queue)
        if delivery.queue == copy.origin.name and copy.origin.counts_deliveries:
            count = _header(delivery, "x-delivery-count", 0)
            require(count >= len(copy.deliveries), "a delivery count fell", copy)
            require(count <= (copy.origin.delivery_limit or count), "a limit was passed", copy)

    def _forget_undone_deliveries(self, copy):
        """Forget what a crash may undo. A dead letter that is sent anew is no redelivery."""
        is_durable = self.history.is_durable
        copy.deliveries = list(filter(is_durable, copy.deliveries))
        copy.first_seen = {
            queue: LONG_AGO
            for queue, moment in copy.first_seen.items()
            if queue == copy.origin.name or is_durable(moment)
        }

    def _check_survivor(self, copy, delivery, happened):
        is_durable = self.history.is_durable
        require(copy.may_survive, "a transient message outlived the broker", copy)
        require(not is_durable(copy.settled), "a settled message came back", copy)
        self._check_flag_and_count(copy, delivery)
        if copy.published is not LONG_AGO:
            happened[copy.published][True] = copy
        if copy.settled:
            happened[copy.settled][False] = copy
        if delivery.queue == copy.origin.name:
            require(not is_durable(copy.left), "a message is back in a queue that it left", copy)
        if copy.left and copy.left.is_commit:
            happened[copy.left][_header(delivery, "x-first-death-reason") == "rejected"] = copy

    def _check_missing(self, copy, happened):
        was_stored = self.history.is_durable(copy.published)
        if copy.must_exist():
            require(not was_stored, "a confirmed message was lost", copy)
            happened[copy.published][False] = copy
        elif was_stored and not (copy.may_be_gone or copy.may_be_dropped or copy.may_be_refused):
            happened[copy.settled][True] = copy

    def _carry_over(self, copy, found):
        """Return whether to keep tracking a copy after a recovery.

        The drain ran on a copy of the disk and ahead in time, so more may have expired there.
        """
        delivery = found.get(copy)
        ended = self.history.is_durable(copy.settled) or not copy.may_survive
        if not delivery and (ended or not copy.may_be_dropped):
            return False
        copy.reset_after_recovery()
        if delivery:
            copy.may_be_refused = False
            copy.moving = delivery.queue != copy.origin.name
            count = 0 if copy.moving else _header(delivery, "x-delivery-count", 0)
            copy.deliveries = [LONG_AGO] * count
        return True

    def _check_order(self, copy, delivery, newest_seen):
        ordering_key = _ordering_key(copy, delivery)
        if ordering_key:
            require(
                newest_seen.get(ordering_key, 0) < copy.message.number, "order was broken", copy
            )
            newest_seen[ordering_key] = copy.message.number
        elif copy.message.delay_header == "x-deliver-at" and delivery.queue == copy.origin.name:
            is_exempt = copy.may_be_out_of_order or _was_retried(copy, delivery)
            if not is_exempt:
                subqueue = "due", copy.group or (delivery.queue, _priority(copy))
                self.order.check_due_order(copy, newest_seen.setdefault(subqueue, []))
