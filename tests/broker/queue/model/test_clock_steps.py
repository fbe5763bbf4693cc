"""Times of day follow a step of the wall clock, and durations do not, also across a restart."""

from contextlib import closing
from random import Random

import pytest
from pika import spec

from leveret.broker.broker import Broker
from leveret.broker.queue.due_times import DELAY_MS_MAX
from leveret.storage.store import Store
from tests.broker.queue.model.client import Client, message_frames
from tests.support.manual import START_MS, ManualHost, ManualNode

pytestmark = pytest.mark.leveret_only

MINUTE_MS, HOUR_MS = 60_000, 3_600_000
BOTH_WAYS = pytest.mark.parametrize("step_ms", [HOUR_MS, -HOUR_MS], ids=["forward", "back"])


class Machine(ManualNode):
    """A node whose machine has a time of day that can be set, and that can reboot."""

    def __init__(self, wall_ms=START_MS):
        self._boots = 0
        self._booted_at_ms = wall_ms - 1000  # As a time of day.
        self._steps_ms = wall_ms - START_MS
        super().__init__()

    def wall_ms(self):
        return self.host.now_ms() + self._steps_ms

    def step(self, step_ms, is_noticed=True):
        self._steps_ms += step_ms
        self._booted_at_ms += step_ms
        if is_noticed:
            self.host.scheduler.on_wall_clock_step(step_ms)
            self.host.settle()

    def come_back(self, ending, downtime_ms=0):
        if "reboot" in ending:
            self._boots += 1
            self._booted_at_ms = self.wall_ms() + downtime_ms
        if "crash" in ending:
            self.broker.store.close()
            self._start(self.host.now_ms() + downtime_ms)
        else:
            self.restart(downtime_ms)

    def _start(self, now_ms):
        self.host = ManualHost(now_ms + self._steps_ms)
        scheduler, self._steps_ms = self.host.scheduler, 0
        scheduler.boot_id, scheduler.booted_at_ms = f"boot {self._boots}", self._booted_at_ms
        store = Store(scheduler, self.disk, self._storage_limits, self._random)
        self.broker = Broker(scheduler, store, self._broker_limits, self._random)
        self.broker.start()
        self.host.settle()
        self.client = Client(self)

    def declare(self, queue, arguments=None):
        self.client.call(1, spec.Queue.Declare(queue=queue, durable=True, arguments=arguments))

    def publish(self, queue, body, headers=None, **options):
        self.client.send(
            message_frames(1, queue, body, headers=headers, delivery_mode=2, **options)
        )

    def drain(self, queue):
        return [got.body for got in iter(lambda: self.client.get(1, queue), None)]

    def ready(self, queue):
        return self.broker.vhosts["/"].queues[queue].ready()


@pytest.fixture
def machine():
    with closing(Machine()) as machine:
        yield machine


@pytest.fixture(params=["running", "stop", "crash", "stop and reboot", "crash and reboot"])
def carry_on(request, machine):
    return lambda: None if request.param == "running" else machine.come_back(request.param)


def assert_ready_after(machine, wait_ms, queue, count):
    machine.host.advance(wait_ms - 50)
    assert machine.ready(queue) == 0
    machine.host.advance(100)
    assert machine.ready(queue) == count


@BOTH_WAYS
@pytest.mark.parametrize("count", [1, 60], ids=["in memory", "paged out"])
def test_a_time_of_day_follows_the_step(machine, carry_on, step_ms, count):
    machine.declare("q")
    due_ms = machine.wall_ms() + max(step_ms, 0) + 20_000
    bodies = [b"%d" % number for number in range(count)]
    for body in bodies:
        machine.publish("q", body, {"x-deliver-at": due_ms})

    machine.step(step_ms)
    carry_on()
    machine.host.jump(due_ms - machine.wall_ms() - 10_000)

    assert_ready_after(machine, 10_000, "q", count)
    assert machine.drain("q") == bodies


def start_durations(machine, count):
    """Start each kind of duration. Each puts `count` messages in the queue "done" after 20 s."""
    machine.declare("done")
    machine.declare("ttl", {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "done"})
    delayed = {"x-delayed-type": "direct"}
    machine.client.call(
        1, spec.Exchange.Declare(0, "x", "x-delayed-message", durable=True, arguments=delayed)
    )
    machine.client.call(1, spec.Queue.Bind(0, "done", "x", "done"))
    for _ in range(count):
        machine.publish("ttl", b"", expiration="20000")
        machine.publish("done", b"", {"x-deliver-after": 20_000})
        machine.publish("done", b"", {"x-delay": 20_000}, exchange="x")
    return 3 * count


@BOTH_WAYS
@pytest.mark.parametrize("count", [1, 30], ids=["in memory", "paged out"])
def test_a_duration_does_not(machine, carry_on, step_ms, count):
    expected = start_durations(machine, count)
    machine.host.advance(5000)

    machine.step(step_ms)
    carry_on()

    assert_ready_after(machine, 15_000, "done", expected)


@BOTH_WAYS
def test_nor_do_retries_and_de_duplication_windows(machine, carry_on, step_ms):
    machine.declare("retried", {"x-delayed-retry-min": 20_000})
    machine.declare("once", {"x-message-deduplication": True, "x-cache-ttl": 20_000})
    key = {"x-deduplication-header": "k"}
    machine.publish("retried", b"")
    machine.client.cast(
        1, spec.Basic.Reject(machine.client.get(1, "retried", False).method.delivery_tag)
    )
    machine.publish("once", b"first", key)

    machine.step(step_ms)
    carry_on()

    machine.publish("once", b"within", key)
    assert_ready_after(machine, 20_000, "retried", 1)
    machine.publish("once", b"after", key)
    assert machine.drain("once") == [b"first", b"after"]


@BOTH_WAYS
@pytest.mark.parametrize("ending", ["stop", "crash"])
def test_a_step_that_the_broker_never_saw_moves_no_duration(machine, step_ms, ending):
    expected = start_durations(machine, 1)

    machine.step(step_ms, is_noticed=False)
    machine.come_back(ending, downtime_ms=5000)

    assert_ready_after(machine, 15_000, "done", expected)


@pytest.mark.parametrize("ending", ["stop and reboot", "crash and reboot"])
def test_a_boot_with_the_clock_behind_costs_no_more_than_the_downtime(machine, ending):
    machine.host.advance(2 * MINUTE_MS)  # The clock is stored each minute.
    expected = start_durations(machine, 1)

    machine.step(-HOUR_MS, is_noticed=False)
    machine.come_back(ending)
    machine.step(HOUR_MS)

    assert_ready_after(machine, 20_000, "done", expected)


def test_durations_run_on_through_a_reboot(machine):
    machine.step(HOUR_MS)
    expected = start_durations(machine, 1)

    machine.come_back("stop and reboot", downtime_ms=15_000)

    assert_ready_after(machine, 5000, "done", expected)


@BOTH_WAYS
def test_a_dead_letter_has_the_time_of_day(machine, step_ms):
    machine.declare("done")
    machine.declare("ttl", {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "done"})
    machine.step(step_ms)

    machine.publish("ttl", b"", expiration="0")

    (death,) = machine.client.get(1, "done").properties.headers["x-death"]
    assert death["time"].timestamp() == machine.wall_ms() // 1000


def test_a_machine_that_started_in_1970_takes_todays_times():
    with closing(Machine(wall_ms=5000)) as machine:
        machine.declare("q")
        machine.step(START_MS)
        machine.publish("q", b"", {"x-deliver-at": machine.wall_ms() + 5000})

        assert_ready_after(machine, 5000, "q", 1)


@pytest.mark.parametrize("seed", range(6))
def test_delays_and_times_of_day_become_ready_in_one_order(machine, seed):
    random = Random(seed)
    machine.declare("q")
    machine.step(HOUR_MS)
    waits = random.sample(range(1000, 5000), 150)
    for wait_ms in waits:
        is_scheduled = random.random() < (0.1, 0.5, 0.9)[seed % 3]
        at, after = {"x-deliver-at": machine.wall_ms() + wait_ms}, {"x-deliver-after": wait_ms}
        machine.publish("q", b"%d" % wait_ms, at if is_scheduled else after)

    if seed < 3:
        machine.come_back("stop", downtime_ms=4000)
    else:
        machine.host.jump(4000)
    machine.host.advance(2000)

    assert machine.drain("q") == [b"%d" % wait_ms for wait_ms in sorted(waits)]


def test_a_step_back_cannot_make_a_commit_refuse_a_due_time_that_it_has_accepted(machine):
    machine.declare("q")
    machine.client.call(1, spec.Tx.Select())
    machine.publish("q", b"first")
    machine.publish("q", b"far", {"x-deliver-at": machine.wall_ms() + DELAY_MS_MAX - MINUTE_MS})
    machine.publish("q", b"last")
    machine.step(-HOUR_MS)

    machine.client.call(1, spec.Tx.Commit())

    assert machine.drain("q") == [b"first", b"last"]
    assert machine.broker.vhosts["/"].queues["q"].delayed() == 1
