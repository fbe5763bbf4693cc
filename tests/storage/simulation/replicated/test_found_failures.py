"""What seeds rarely reach or cannot tell, each staged on one simulated node."""

from random import Random

import pytest
from pika import spec

from leveret.broker.inspection.delayed import Cancellation
from leveret.broker.queue import delivery
from leveret.cluster.forwarding.forwarding import Forwarding
from leveret.cluster.replica_group import EPOCH_GAP
from leveret.cluster.replication.protocol.messages import Operations
from leveret.cluster.replication.serving import Serving
from leveret.cluster.replication.stored_replica import StoredReplica
from leveret.message.message import Message, make_address
from leveret.runtime.scheduler import NEVER
from leveret.storage.journal.operations import Operation
from leveret.storage.replica.live_set import LiveSet, encode_live_set
from leveret.storage.replica.operations import OperationWriter, settle_range
from leveret.storage.subqueue_keys import FIRST_PARKING_SUBQUEUE
from tests.storage.simulation.queues import HOUR_MS
from tests.storage.simulation.replicated.contents import contents_of
from tests.storage.simulation.scenario import LARGE_BODY, Scenario

MESSAGE = Message(make_address("", ""), bytes(2), b"body")


class Lead(Scenario):
    """One queue whose only copy is here."""

    def __init__(self, name):
        super().__init__()
        self.start(name, prepare=Forwarding)
        self.queue = self.node.vhost.queues[name]
        self.serving = Serving(self.node.broker.peers, self.queue)

    def convert(self):
        self.copy = StoredReplica.create(self.node.broker, self.queue.id, 0, self.queue.id)
        return self.copy

    def lead(self):
        def commit(index, _):
            self.copy.sync(lambda: self.copy.commit(index))

        self.copy.begin_epoch(self.copy.highest_position() + EPOCH_GAP, commit)
        self.serving.begin(self.copy.backlog, 1)

    def step_down(self):
        self.serving.end()
        self.copy.end_epoch()


def test_transient_messages_are_durable_once_their_queue_is_a_synced_copy():
    scene, synced = Lead("plain"), []
    bodies = [b"taken", LARGE_BODY, b"spilled", b"fresh"]
    for body in bodies:
        scene.publish("plain", body, persistent=False)
        if body == b"spilled":
            scene.queue.main_subqueue.write_to_segments(NEVER)
    scene.call(spec.Basic.Get(queue="plain"))
    scene.convert().sync(lambda: synced.append(True))
    scene.node.run_until(lambda: synced, "a sync")
    scene.disk.cut_power()
    found = contents_of(scene.start().node.store.backlogs[scene.queue.id], scene.disk)
    assert [held.body for held in found.values()] == bodies


@pytest.mark.parametrize("conclude", ["settle", "put_back"])
def test_an_entry_from_an_earlier_epoch_does_not_free_its_group(conclude):
    scene = Lead("grouped")
    scene.convert()
    scene.lead()
    for body in (b"first", b"second"):
        scene.publish("grouped", body, headers={"x-group-id": "a"})
    stale = delivery.take(scene.queue)
    scene.step_down()
    scene.lead()
    scene.wait(10)
    scene.call(spec.Basic.Get(queue="grouped"))
    getattr(scene.queue, conclude)(stale)
    scene.call(spec.Basic.Get(queue="grouped"))
    assert [each.body for each in scene.deliveries] == [b"first"]


@pytest.mark.parametrize("is_deposed", [False, True])
def test_a_new_leader_reads_its_keys_off_the_loop_before_it_serves(is_deposed):
    scene = Lead("once")
    scene.convert()
    scene.lead()
    for number in range(40):
        scene.publish("once", headers={"x-deduplication-header": number})
        if number == 30:
            scene.checkpoint()
    scene.step_down()
    scene.lead()
    assert scene.queue.remote is not None
    if is_deposed:
        scene.step_down()
    scene.wait(100)
    assert (scene.queue.remote is not None) == is_deposed
    assert scene.node.broker.deduplication_budget.used == (0 if is_deposed else 40)


def test_a_subqueue_is_not_dropped_before_its_last_settle_is_committed():
    scene = Lead("plain")
    backlog = scene.convert().backlog
    scene.lead()
    subqueue = backlog.subqueue(FIRST_PARKING_SUBQUEUE)
    subqueue.push(MESSAGE, NEVER, True, 0)
    scene.wait(10)
    subqueue.purge()
    assert not backlog.can_drop(subqueue)
    scene.wait(10)
    assert backlog.can_drop(subqueue)


def test_a_cancellation_takes_nothing_from_a_copy_that_has_stopped_leading():
    scene = Lead("plain")
    backlog = scene.convert().backlog
    scene.lead()
    properties = spec.BasicProperties(message_id="7", headers={"x-deliver-after": HOUR_MS})
    scene.channel.publish("", "plain", properties, b"")
    scene.wait(10)
    scene.checkpoint()
    cancellation = Cancellation(scene.queue, "7")
    scene.step_down()
    scene.node.run_until(lambda: cancellation.done.done, "the search")
    assert (cancellation.cancelled, len(contents_of(backlog, scene.disk))) == (0, 1)


def test_a_former_leader_takes_older_messages_for_a_subqueue_that_it_never_had():
    scene, writer = Lead("plain"), OperationWriter()
    copy = scene.convert()
    scene.lead()
    scene.step_down()
    operation = Operation()
    operation.set_enqueue(3, 17, NEVER, 0)
    writer.add_enqueue(operation, MESSAGE)
    operation.set_settle(3, 17, 18, 0)
    writer.add(operation)
    copy.append(2 * EPOCH_GAP, Operations(writer.out.getvalue()))
    assert not contents_of(copy.backlog, scene.disk)


def test_a_count_that_follows_a_checkpoint_at_the_same_index_is_replayed():
    scene, enqueue, count = Lead("plain"), OperationWriter(), OperationWriter()
    scene.convert()
    scene.serving.end()
    operation = Operation()
    operation.set_enqueue(0, 0, NEVER, 0)
    enqueue.add_enqueue(operation, MESSAGE)
    operation.set_deliver(0, 0, 2)
    count.add(operation)
    scene.copy.append(5, Operations(enqueue.out.getvalue()))
    scene.checkpoint()
    scene.copy.append(6, Operations(count.out.getvalue()))
    scene.wait(200)
    scene.disk.cut_power()
    backlog = scene.start().node.store.backlogs[scene.queue.id]
    assert (backlog.index, contents_of(backlog, scene.disk)[0, 0].deliveries) == (6, 2)


def test_a_part_counts_the_body_files_that_go_with_it():
    scene, parts, cursors = Lead("plain"), [], {}
    copy = scene.convert()
    for _ in range(20):
        scene.publish("plain", LARGE_BODY)
    while copy.snapshot_tail(cursors) is None:
        copy.read_chunk(cursors, parts.append)
        scene.wait(10)
    assert {len(part.files) for part in parts} == {2}


@pytest.mark.parametrize("seed", range(4))
def test_scattered_positions_are_reconciled_across_pages(seed):
    random, store = Random(seed), Scenario().start().node.store
    leader, follower = store.backlog(1, True), store.backlog(2, True)
    live, start = set(), random.choice([0, EPOCH_GAP - 5000])
    for backlog in (leader, follower):
        backlog.raise_position_floor(start)
        for _ in range(20_000):
            backlog.subqueue(0).push(MESSAGE, NEVER, True, 0)
        backlog.subqueue(0).write_to_segments(random.randrange(8 << 20))
    position = start
    while position < start + 20_000:
        end = min(position + random.choice([1, 1, 2, 30, 30, 9000 * (seed % 2)]), start + 20_000)
        if random.random() < 0.5:
            live.update(range(position, end))
        else:
            settle_range(leader.subqueue(0), position, end, 0)
        position = end
    described = encode_live_set(leader)
    assert len(described) < 3000
    assert LiveSet(described).can_catch_up(follower)
    LiveSet(described).settle_surplus(follower)
    follower.subqueue(0).durable_bytes = len(live) * len(MESSAGE.body)
    assert {place[1] for place in contents_of(follower, store.disk)} == live
    assert follower.index <= leader.index
