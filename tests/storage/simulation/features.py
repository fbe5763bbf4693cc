"""The workload with delays, retries, de-duplication and ordered groups."""

from dataclasses import replace

from leveret.broker.inspection.removal import Cancellation
from leveret.broker.records import PolicyRecord
from tests.storage.simulation.actor import CONFIRMING, PLAIN, TRANSACTIONAL
from tests.storage.simulation.errors import require
from tests.storage.simulation.oracle import ACK, REQUEUE
from tests.storage.simulation.queues import DELAYED_EXCHANGE, KINDS, ORIGINS, POLICY_DRIVEN
from tests.storage.simulation.workload import Workload

_POLICY_PARTS = (
    {"message-groups": True},
    {"delayed-retry-min": 200},
    {"message-deduplication": True},
    {"cache-ttl": 700},
)


class FeatureWorkload(Workload):
    def __init__(self, random, oracle, clock, inline_bytes_max, featured, reached):
        kinds = random.sample(featured, min(random.choice([1, 1, 2, 3]), len(featured)))
        kinds += random.sample(ORIGINS, random.choice([0, 0, 1]))
        super().__init__(random, oracle, clock, inline_bytes_max, kinds)
        self._reached = reached
        self._delay_chance = random.choice([0, 0.1, 0.8])
        self._group_count = random.choice([1, 3, 20])
        self._outcomes += [REQUEUE] * random.choice([0, 3])
        # The delayed exchange leads to this queue, and neither is ever removed.
        self._delayed_target = random.choice([None, None, kinds[0].name])
        if kinds[0].refuses or not kinds[0].durable:
            self._delayed_target = None
        weights = {
            self._resend: random.choice([2, 10]),
            self._fail: random.choice([1, 8]),
            self._cancel_message: 2,
            self._change_policy: 3,
            self._publish_to_delayed_exchange: 8,
        }
        self._actions += weights
        self._weights += weights.values()

    def begin(self, node):
        """Connect, and resend what was not confirmed, as a careful publisher would."""
        super().begin(node)
        if self._random.random() < 0.5:  # While retries still wait.
            self._get(self._active[0])
        used = self._oracle.keys.used
        unconfirmed = [name for name, copy in used.items() if not copy.sent.promised]
        for name in unconfirmed[-20:]:
            self._send_again(self._active[0], name)

    def close_channels(self):
        """Close all channels, then check that an unacknowledged message holds up only its group."""
        super().close_channels()
        self._node.catch_up()
        for queue in self._topology.names("queue"):
            if KINDS[queue].has_groups:
                self._work_past_a_stuck_group(queue)

    def _work_past_a_stuck_group(self, queue):
        stuck, worker = self._add_actor(PLAIN), self._add_actor(PLAIN)
        stuck.get(queue, auto_ack=False)
        self._node.run_until(stuck.channel.is_answered, "a get")
        self._node.catch_up()
        held = {copy.group for copy in stuck.unacked.values()} - {None}
        others = [
            copy
            for copy in self._oracle.copies_of(queue)
            if copy.group not in held and not copy.held
        ]
        worker.consume(queue, 4, auto_ack=False)

        def is_done():
            for tag in list(worker.unacked):
                worker.settle(tag, False, ACK)
            others[:] = [copy for copy in others if copy.is_surely_in_origin()]
            return not others

        self._node.run_until(is_done, "the groups that are not stuck")
        self._reached["stuck group"] += len(held)
        stuck.close()
        worker.close()

    def _message(self, actor, large):
        random, message = self._random, super()._message(actor, large)
        if random.random() < 0.8:
            message.group = f"group {random.randrange(self._group_count)}"
        if random.random() < 0.8:
            message.key = f"key {message.number}"
        if random.random() < self._delay_chance:
            self._delay(message, random.choice(["x-deliver-at", "x-deliver-at", "x-deliver-after"]))
        return message

    def _delay(self, message, header):
        message.delay_header = header
        message.due_ms = message.sent_ms + self._random.randint(1, self._random.choice([9, 4000]))
        if header == "x-deliver-at":  # So that many are due at once, and some are overdue.
            message.due_ms -= message.due_ms % self._random.choice([1, 100])

    def _wants_auto_ack(self, queue):
        """Avoid auto-ack with groups, as two sockets could show their messages in either order."""
        return super()._wants_auto_ack(queue) and not KINDS[queue].has_groups

    def _declarable(self):
        return [*super()._declarable(), ("exchange", DELAYED_EXCHANGE)]

    def _bindable(self):
        ends = {("exchange", DELAYED_EXCHANGE), ("queue", self._delayed_target)}
        binding = [("binding", DELAYED_EXCHANGE, self._delayed_target)]
        return super()._bindable() + binding * (ends <= set(self._topology.defined))

    def _removable(self):
        kept = {DELAYED_EXCHANGE, self._delayed_target}
        return [definition for definition in super()._removable() if definition[1] not in kept]

    def _publish_to_delayed_exchange(self, actor):
        if ("binding", DELAYED_EXCHANGE, self._delayed_target) in self._topology.defined:
            for _ in range(self._random.choice([1, 12])):
                message = replace(self._message(actor, large=False), persistent=True, key=None)
                self._delay(message, "x-delay")
                actor.publish(message, DELAYED_EXCHANGE, "")

    def _fail(self, actor):
        self._get(actor)
        self._node.catch_up()
        if actor.unacked:
            actor.settle(max(actor.unacked), False, REQUEUE)

    def _resend(self, actor):
        if names := list(self._oracle.keys.used):
            self._send_again(actor, self._random.choice(names[-self._random.choice([3, 300]) :]))

    def _send_again(self, actor, name):
        queue, key = name
        if ("queue", queue) not in self._topology.defined:
            return
        if actor.mode == TRANSACTIONAL and KINDS[queue].refuses:
            actor = self._add_actor(CONFIRMING)
        self._admin.catch_up()
        actor.publish(replace(self._message(actor, large=False), key=key), "", queue)
        if actor.mode == TRANSACTIONAL:
            actor.commit()
        is_new = not self._oracle.keys.used[name].may_be_gone
        self._admin.catch_up()
        self._reached["key used anew"] += is_new
        self._reached["duplicate"] += self._oracle.keys.check_duplicate(name)
        if actor.mode == CONFIRMING and self._random.random() < 0.3:
            self._node.run_until(actor.channel.is_answered, "a confirm")

    def _cancel_message(self, _):
        self._admin.catch_up()
        name = self._random.choice(self._origins)
        copies = [
            copy
            for copy in self._oracle.copies_of(name)
            if not copy.settled and max(copy.message.due_ms, copy.retry_at_ms) > self._clock.ms
        ]
        if not copies or name not in self._node.vhost.queues:
            return
        copy, queue = self._random.choice(copies), self._node.vhost.queues[name]
        if copy.message.delay_header == "x-delay" and not copy.first_seen:
            queue = self._node.vhost.exchanges[DELAYED_EXCHANGE].delay_queue
        was_possibly_gone, copy.may_be_gone = copy.may_be_gone, True
        cancellation = Cancellation(queue, str(copy.message.number))
        self._node.run_until(lambda: cancellation.done.done, "a cancellation")
        copy.may_be_gone = was_possibly_gone
        if cancellation.taken:
            copy.settled = self._oracle.history.now()
            self._oracle.history.promise(copy.settled, False)
            self._reached["cancellation"] += 1
        elif copy.is_surely_in_origin():
            require(copy.message.due_ms <= self._clock.ms, "a cancellation missed", copy)

    def _change_policy(self, _):
        if POLICY_DRIVEN not in self._origins:
            return
        definition = {"max-length": 1 << 20}  # A policy must have some key.
        for part in self._random.sample(_POLICY_PARTS, self._random.randrange(5)):
            definition |= part
        self._node.host.scheduler.read_clock()
        record = PolicyRecord(
            0, "/", "features", False, f"^{POLICY_DRIVEN}$", "queues", 0, definition
        )
        self._node.broker.put_definition(record)
        self._reached["policy"] += 1
