"""Queue features in combination, against a plain model.

For a long run with fresh random seeds, set LEVERET_MODEL_RUNS=20000 and give `--timeout 0`.

The model knows one outcome for each command. Where a read from disk decides between two that are
both right, the rules steer round the choice, and say so.
"""

import sys
from dataclasses import replace
from math import inf

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.broker.queue.model import plain_queue, selection
from tests.broker.queue.model.pair import Pair
from tests.broker.queue.model.plain_queue import Options
from tests.broker.queue.model.runs import LONG_RUNS, machine_settings, one_of
from tests.support.manual import TINY_STORAGE

LARGE = TINY_STORAGE.inline_body_bytes_max + 1


queue_options = st.builds(
    Options,
    quorum=st.booleans(),
    priority_max=one_of(None, 2),
    ttl_ms=one_of(None, None, None, 0, 40, 5000),
    length_max=one_of(None, None, None, 0, 1, 4, 15),
    bytes_max=one_of(None, None, None, 60, 400),
    overflow=one_of("drop-head", "drop-head", "reject-publish", "reject-publish-dlx"),
    delivery_limit=one_of(None, None, 0, 1, 2),
    dead_letters=one_of(
        plain_queue.NOWHERE,
        plain_queue.TO_A_QUEUE,
        plain_queue.TO_A_QUEUE,
        plain_queue.TO_ITSELF,
        plain_queue.TO_A_FULL_QUEUE,
        plain_queue.TO_NO_QUEUE,
        plain_queue.TO_NO_EXCHANGE,
        plain_queue.TO_A_LATE_EXCHANGE,
    ),
    parks=one_of(True, True, False),
    keeps_history=one_of(False, True),
)
storage_limits = st.builds(
    replace,
    st.just(TINY_STORAGE),
    message_memory_bytes=one_of(2048, 600, 8192),
    segment_span=one_of(8, 2, 64),
    segment_bytes=one_of(1024, 8192),
)
# One draw for a whole message, since drawing takes longer than the broker does.
messages = st.sampled_from(
    [
        (size, persistent, ttl_ms)
        for ttl_ms in (None, None, None, None, 0, 3, 50, 2500, 7000, 10**9)
        for persistent in (True, True, False)
        for size in (10, 0, 30, LARGE - 1)
    ]
)
priorities = one_of(None, 0, 1, 4, 5)


class QueueMachine(RuleBasedStateMachine):
    pair = None

    @initialize(options=queue_options, limits=storage_limits)
    def declare(self, options, limits):
        self.pair = Pair(options, limits)
        self.plain = self.pair.plain

    @rule(message=messages, priority=priorities)
    def publish(self, message, priority):
        self.pair.publish((*message[:2], priority, message[2]))

    @rule(message=messages, priority=priorities)
    def publish_to_a_body_file(self, message, priority):
        """Publish one large message alone: a consumer has no credit while it is streamed."""
        self.pair.publish((LARGE + message[0], message[1], priority, message[2]))

    @rule(burst=st.lists(messages, min_size=4, max_size=24), priority=priorities)
    def publish_a_burst(self, burst, priority):
        """Publish in one priority: a waiting consumer may get the first or the most urgent."""
        burst = [(size, persistent, priority, ttl_ms) for size, persistent, ttl_ms in burst]
        if self.plain.dead_letters == plain_queue.TO_A_LATE_EXCHANGE:
            # A dead letter counts against the limit from when it is found to have nowhere to go.
            for message in burst:
                self.pair.publish(message)
        else:
            self.pair.publish(*burst)

    @rule(count=st.integers(1, 6), auto_ack=one_of(False, False, True))
    def get(self, count, auto_ack):
        for _ in range(count):
            self.pair.get(auto_ack)

    @rule(
        prefetch=one_of(1, 2, 5, 0),
        auto_ack=one_of(False, False, False, True),
        divisor=one_of(None, None, None, 2, 5),
    )
    def consume_or_cancel(self, prefetch, auto_ack, divisor):
        if self.plain.prefetch is None:
            self.pair.consume(prefetch, auto_ack, divisor)
        else:
            self.pair.cancel()

    @precondition(lambda self: self.plain.unacked)
    @rule(which=st.integers(-3, 5), multiple=st.booleans(), outcome=one_of("ack", "reject"))
    def settle(self, which, multiple, outcome):
        self._settle(which, multiple, outcome)

    @precondition(lambda self: self.plain.unacked)
    @rule(which=st.integers(-3, 5), multiple=st.booleans())
    def requeue(self, which, multiple):
        self._keep_expiry_and_trimming_apart()
        if self.plain.unacked:
            self._settle(which, multiple, "requeue")

    @rule(is_paused=one_of(False, False, True), has_rate=one_of(False, False, True))
    def hold_back_or_let_go(self, is_paused, has_rate):
        if has_rate != self.plain.has_rate:
            self.pair.set_rate(has_rate)
        self.pair.set_paused(is_paused)

    @rule()
    def close_channel(self):
        self._keep_expiry_and_trimming_apart()
        self.pair.close_channel()

    @precondition(lambda self: self.plain.ready)
    @rule()
    def purge(self):
        self.pair.purge()

    @precondition(lambda self: self.plain.ready)
    @rule(divisor=one_of(1, 2, 3, 7), act=one_of(selection.remove, selection.move, selection.copy))
    def select(self, divisor, act):
        act(self.pair, selection.search(self.pair, divisor), divisor)

    @precondition(lambda self: self.plain.ready)
    @rule(offset=st.integers(0, 20))
    def browse(self, offset):
        selection.browse(self.pair, offset)

    @rule(duration_ms=one_of(1, 10, 45, 200, 1000, 3000))
    def advance(self, duration_ms):
        self.pair.advance(duration_ms)

    @precondition(lambda self: self._next_deadline_in_ms() < 10_000)
    @rule(late_ms=one_of(0, 1))
    def advance_to_a_deadline(self, late_ms):
        self.pair.advance(self._next_deadline_in_ms() + late_ms)

    @rule(downtime_ms=one_of(0, 20, 4000, 10**9 - 1000))
    def restart(self, downtime_ms):
        self._keep_expiry_and_trimming_apart()
        self.pair.restart(0 if self._returns_would_trim() else downtime_ms)

    @precondition(lambda self: self.plain.held)
    @rule()
    def declare_late_exchange(self):
        self.pair.declare_late_exchange()

    @precondition(lambda self: self.plain.dead or self.plain.parked)
    @rule()
    def take_dead_letters(self):
        self.pair.take_dead_letters()

    @invariant()
    def agrees_and_accounts_for_every_message(self):
        self.pair.compare()

    def teardown(self):
        if self.pair is not None:
            if sys.exception() is None:
                self.pair.drain()
            self.pair.node.close()

    def _settle(self, which, multiple, outcome):
        tag = list(self.plain.unacked)[which % len(self.plain.unacked)]
        options = self.plain.options
        arrival_matters = (
            (options.priority_max or options.quorum)
            or options.ttl_ms == 0
            or (options.length_max is not None or options.bytes_max is not None)
        )
        if self.plain.moves_to_the_back(outcome) and arrival_matters:
            # The queue goes on while such a message is read back, so nothing else may happen.
            self.pair.cancel()
            multiple = False
        self.pair.settle(tag, multiple, outcome)

    def _keep_expiry_and_trimming_apart(self):
        """Keep overdue messages from returning to a full queue, where either may come first."""
        overdue = [tag for tag, item in self.plain.unacked.items() if self.plain.is_overdue(item)]
        if overdue and self._returns_would_trim():
            self.pair.cancel()
            for tag in overdue:
                self.pair.settle(tag, False, "ack")

    def _returns_would_trim(self):
        return self.plain.would_trim(list(self.plain.unacked.values()))

    def _next_deadline_in_ms(self):
        return min((item.deadline_ms for item in self.plain.ready), default=inf) - self.plain.now_ms


TestQueueModel = QueueMachine.TestCase
TestQueueModel.settings = settings(machine_settings, max_examples=LONG_RUNS or 150)
