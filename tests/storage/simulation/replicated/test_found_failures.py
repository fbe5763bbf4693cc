"""Cases that seeds rarely reach or cannot check, each staged on one simulated node."""

from random import Random

import pytest
from pika import spec

from leveret.broker.inspection.removal import Cancellation
from leveret.cluster.forwarding.forwarding import Forwarding
from leveret.cluster.replica_group import EPOCH_GAP
from leveret.cluster.replication.protocol.messages import Operations
from leveret.cluster.replication.queue_replica import QueueReplica
from leveret.cluster.replication.serving import ServingSwitch
from leveret.message.message import Message, make_address
from leveret.runtime.future import Future
from leveret.runtime.scheduler import NEVER
from leveret.storage.journal.operations import Operation
from leveret.storage.replica.live_set import LiveSet, encode_live_set
from leveret.storage.replica.operations import OperationWriter, remove_range
from leveret.storage.subqueue_keys import FIRST_PARKING_SUBQUEUE
from tests.storage.simulation.queues import HOUR_MS
from tests.storage.simulation.replicated.contents import contents_of
from tests.storage.simulation.scenario import LARGE_BODY, Scenario

MESSAGE = Message(make_address("", ""), bytes(2), b"body")


class SoleReplica(Scenario):
    """One queue whose only replica is here."""

    def __init__(self, name):
        super().__init__()
        self.start(name, prepare=Forwarding)
        self.queue = self.node.vhost.queues[name]
        self.serving = ServingSwitch(self.node.broker.registry.placement, self.queue)

    def convert(self):
        self.replica = QueueReplica.create(self.node.broker, self.queue.id, 0, self.queue.id)
        return self.replica

    def lead(self):
        def commit(index, _):
            self.replica.sync(lambda: self.replica.commit(index))

        self.replica.begin_epoch(self.replica.highest_position() + EPOCH_GAP, commit)
        self.serving.begin(self.replica.backlog, 1)

    def step_down(self):
        self.serving.end()
        self.replica.end_epoch()


def test_transient_messages_are_durable_once_their_queue_is_a_synced_replica():
    scenario, synced = SoleReplica("plain"), []
    bodies = [b"taken", LARGE_BODY, b"paged out", b"fresh"]
    for body in bodies:
        scenario.publish("plain", body, persistent=False)
        if body == b"paged out":
            scenario.queue.backend.main_subqueue.write_to_segments(NEVER)
    scenario.call(spec.Basic.Get(queue="plain"))
    scenario.convert().sync(lambda: synced.append(True))
    scenario.node.run_until(lambda: synced, "a sync")
    scenario.disk.cut_power()
    found = contents_of(scenario.start().node.store.backlogs[scenario.queue.id], scenario.disk)
    assert [held.body for held in found.values()] == bodies


@pytest.mark.parametrize("transient_bytes", [1, 500])
def test_a_crash_before_transient_messages_are_durable_leaves_their_bytes_out(transient_bytes):
    scenario = SoleReplica("plain")
    for body in (b"acked meanwhile", b"in a segment", LARGE_BODY):
        scenario.publish("plain", body)
    scenario.checkpoint()
    scenario.publish("plain", bytes(transient_bytes), persistent=False)
    scenario.publish("plain", b"in the journal")
    store = scenario.node.store
    scenario.call(spec.Basic.Get(queue="plain"))
    store.checkpointer.running = Future()  # The next checkpoint never begins.
    scenario.convert()
    scenario.channel.cast(spec.Basic.Ack(delivery_tag=1))
    scenario.wait(10)
    synced = store.journal.committed()
    scenario.node.run_until(lambda: synced.done, "a sync")

    for _ in range(2):
        scenario.disk.cut_power()
        backlog = scenario.start().node.store.backlogs[scenario.queue.id]
        kept = [b"in a segment", LARGE_BODY, b"in the journal"]
        assert (backlog.ready, backlog.ready_bytes) == (3, sum(map(len, kept)))


def test_no_snapshot_shows_what_a_sole_replica_has_yet_to_sync():
    scenario, unsynced = SoleReplica("plain"), []
    replica, journal = scenario.convert(), scenario.node.store.journal
    scenario.lead()
    scenario.publish("plain")
    scenario.queue.backend.main_subqueue.purge()
    replica.hold_snapshots_until_synced()
    end = journal.end_offset()
    replica.between_log_entries(lambda: unsynced.append(journal.synced_offset < end))
    scenario.wait(100)
    assert unsynced == [False]


@pytest.mark.parametrize("method", ["remove", "put_back"])
def test_an_entry_from_an_earlier_epoch_does_not_free_its_group(method):
    scenario = SoleReplica("grouped")
    scenario.convert()
    scenario.lead()
    for body in (b"first", b"second"):
        scenario.publish("grouped", body, headers={"x-group-id": "a"})
    stale = scenario.queue.backend.take()
    scenario.step_down()
    scenario.lead()
    scenario.wait(10)
    scenario.call(spec.Basic.Get(queue="grouped"))
    getattr(scenario.queue, method)(stale)
    scenario.call(spec.Basic.Get(queue="grouped"))
    assert [delivered.body for delivered in scenario.deliveries] == [b"first"]


@pytest.mark.parametrize("is_deposed", [False, True])
def test_a_new_leader_reads_its_keys_off_the_loop_before_it_serves(is_deposed):
    scenario = SoleReplica("once")
    scenario.convert()
    scenario.lead()
    for number in range(40):
        scenario.publish("once", headers={"x-deduplication-header": number})
        if number == 30:
            scenario.checkpoint()
    scenario.step_down()
    scenario.lead()
    assert not scenario.queue.is_local()
    if is_deposed:
        scenario.step_down()
    scenario.wait(100)
    assert (not scenario.queue.is_local()) == is_deposed
    assert scenario.node.broker.deduplication_budget.used == (0 if is_deposed else 40)


def test_a_subqueue_is_not_dropped_before_its_last_removal_is_committed():
    scenario = SoleReplica("plain")
    backlog = scenario.convert().backlog
    scenario.lead()
    subqueue = backlog.subqueue(FIRST_PARKING_SUBQUEUE)
    subqueue.push(MESSAGE, NEVER, durable=True, deliveries=0)
    scenario.wait(10)
    subqueue.purge()
    assert not backlog.can_drop(subqueue)
    scenario.wait(10)
    assert backlog.can_drop(subqueue)


def test_a_cancellation_takes_nothing_from_a_replica_that_has_stopped_leading():
    scenario = SoleReplica("plain")
    backlog = scenario.convert().backlog
    scenario.lead()
    properties = spec.BasicProperties(message_id="7", headers={"x-deliver-after": HOUR_MS})
    scenario.channel.publish("", "plain", properties, b"")
    scenario.wait(10)
    scenario.checkpoint()
    cancellation = Cancellation(scenario.queue, "7")
    scenario.step_down()
    scenario.node.run_until(lambda: cancellation.done.done, "the search")
    assert (cancellation.taken, len(contents_of(backlog, scenario.disk))) == (0, 1)


def test_a_former_leader_takes_older_messages_for_a_subqueue_that_it_never_had():
    scenario, writer = SoleReplica("plain"), OperationWriter()
    replica = scenario.convert()
    scenario.lead()
    scenario.step_down()
    operation = Operation()
    operation.set_enqueue(3, 17, NEVER, 0)
    writer.add_enqueue(operation, MESSAGE)
    operation.set_removal(3, 17, 18, 0)
    writer.add(operation)
    replica.append(2 * EPOCH_GAP, Operations(writer.out.getvalue()))
    assert not contents_of(replica.backlog, scenario.disk)


def test_a_count_that_follows_a_checkpoint_at_the_same_index_is_replayed():
    scenario, enqueue, count = SoleReplica("plain"), OperationWriter(), OperationWriter()
    scenario.convert()
    scenario.serving.end()
    operation = Operation()
    operation.set_enqueue(0, 0, NEVER, 0)
    enqueue.add_enqueue(operation, MESSAGE)
    operation.set_deliver(0, 0, 2)
    count.add(operation)
    scenario.replica.append(5, Operations(enqueue.out.getvalue()))
    scenario.checkpoint()
    scenario.replica.append(6, Operations(count.out.getvalue()))
    scenario.wait(200)
    scenario.disk.cut_power()
    backlog = scenario.start().node.store.backlogs[scenario.queue.id]
    assert (backlog.index, contents_of(backlog, scenario.disk)[0, 0].deliveries) == (6, 2)


def test_a_chunk_counts_the_body_files_that_go_with_it():
    scenario, chunks, cursors = SoleReplica("plain"), [], {}
    replica = scenario.convert()
    for _ in range(20):
        scenario.publish("plain", LARGE_BODY)
    while replica.snapshot_tail(cursors) is None:
        replica.read_chunk(cursors, chunks.append)
        scenario.wait(10)
    assert {len(chunk.files) for chunk in chunks} == {2}


@pytest.mark.parametrize("seed", range(4))
def test_scattered_positions_are_reconciled_across_pages(seed):
    random, store = Random(seed), Scenario().start().node.store
    leader, follower = store.backlog(1, durable=True), store.backlog(2, durable=True)
    live, start = set(), random.choice([0, EPOCH_GAP - 5000])
    for backlog in (leader, follower):
        backlog.raise_position_floor(start)
        for _ in range(20_000):
            backlog.subqueue(0).push(MESSAGE, NEVER, durable=True, deliveries=0)
        backlog.subqueue(0).write_to_segments(random.randrange(8 << 20))
    position = start
    while position < start + 20_000:
        end = min(position + random.choice([1, 1, 2, 30, 30, 9000 * (seed % 2)]), start + 20_000)
        if random.random() < 0.5:
            live.update(range(position, end))
        else:
            remove_range(leader.subqueue(0), position, end, 0)
        position = end
    described = encode_live_set(leader)
    assert len(described) < 3000
    assert LiveSet(described).can_catch_up(follower)
    LiveSet(described).remove_surplus(follower)
    follower.subqueue(0).durable_bytes = len(live) * len(MESSAGE.body)
    assert {location[1] for location in contents_of(follower, store.disk)} == live
    assert follower.index <= leader.index
