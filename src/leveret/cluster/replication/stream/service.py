"""Connects this node's streams to their replicas and their leaders, and serves those that it leads.

A node reads from its own replica while that is in sync, and otherwise from the leader.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from leveret.broker.errors import not_found
from leveret.broker.queue.queue import Queue
from leveret.broker.stream.local_leader import LocalLeader
from leveret.broker.stream.local_stream import LocalStream
from leveret.broker.stream.stream import Stream
from leveret.cluster.forwarding.forwarding import NO_LEADER, Forwarding
from leveret.cluster.replica_group import EPOCH_GAP, ReplicaGroup
from leveret.cluster.replication.link import ReplicationLink
from leveret.cluster.replication.stream.calls import StreamCalls
from leveret.cluster.replication.stream.group_leases import GroupLeases
from leveret.cluster.replication.stream.remote_leader import RemoteLeader
from leveret.cluster.replication.stream.replica import StreamReplica
from leveret.cluster.replication.stream_requests import (
    AwaitReport,
    Call,
    GroupsChanged,
    Read,
    ReportMembers,
    Request,
    Seek,
    StreamMessage,
)
from leveret.runtime.future import Future, failed, wait_all
from leveret.runtime.scheduler import Timer

_GROUP_LEASE_IN_NODE_LEASES = 0.4  # An active consumer outlasts a failover, which takes half that.
_GATHER_MS = 1000  # A node that takes longer is counted by its last report.


@dataclass
class _ServedStream:
    """A stream that this node serves."""

    epoch: int
    replica: StreamReplica
    leader: LocalLeader
    leases: GroupLeases


class StreamService:
    """The cluster's part of all streams on one node."""

    def __init__(
        self, forwarding: Forwarding, links: dict[str, ReplicationLink], node_lease: float
    ) -> None:
        self._forwarding = forwarding
        self._scheduler = forwarding.broker.scheduler
        self._node = forwarding.broker.node_name
        self._links = links
        self._lease_ms = round(1000 * _GROUP_LEASE_IN_NODE_LEASES * node_lease)
        self._calls = StreamCalls(forwarding.broker.store, links)
        self._leaders: dict[int, RemoteLeader] = {}  # Of every stream, by its id.
        self._served: dict[int, _ServedStream] = {}

    def attach(self, queue: Queue) -> RemoteLeader:
        """Have a stream's requests go to its leader, and wait until one is known."""
        leader = self._leaders.get(queue.id)
        if leader is None:
            leader = self._leaders[queue.id] = RemoteLeader(
                queue,
                partial(self._send, queue.id),
                lease_ms=self._lease_ms,
                timeout_ms=self._forwarding.limits.leader_timeout_ms // 2,
            )
            _stream_of(queue).set_leader(leader)
        return leader

    def detach(self, queue: Queue) -> None:
        """Let go of a stream that has been deleted."""
        self.stop_serving(queue)
        if queue.id in self._leaders:
            self._leaders.pop(queue.id).close()
        broker = self._forwarding.broker
        if queue.id in broker.store.streams.logs and queue.id not in broker.replica_records:
            broker.store.streams.logs[queue.id].drop()  # A single broker's, not replicated yet.

    def on_group(self, queue: Queue, group: ReplicaGroup) -> None:
        leader, stream = self.attach(queue), _stream_of(queue)
        copy_nodes = tuple(node for node in group.nodes if node in group.in_sync.values())
        stream.set_placement(group.leader, copy_nodes)
        if (group.leader, group.epoch) != (leader.node, leader.epoch):
            is_change = bool(leader.node)
            leader.follow(group.leader, group.epoch)
            if is_change:
                stream.set_leader(leader)

    def read_from(self, queue: Queue, replica: StreamReplica | None) -> None:
        """Have this node's readers use a replica, or with None the leader."""
        _stream_of(queue).set_log(None if replica is None else replica.log)

    def configure(self, queue: Queue, replica: StreamReplica) -> None:
        """Have a replica roll its segments as the others do, even while nobody reads it."""
        _stream_of(queue).configure_log(replica.log)

    def serve(self, queue: Queue, replica: StreamReplica, epoch: int) -> None:
        """Begin to serve a stream that this node leads, now that its marker is committed."""
        if queue.deleted or queue.vhost.context.stopping:
            return
        self.read_from(queue, replica)
        local = LocalStream(_stream_of(queue))
        local.gather_readers = partial(self._gather_readers, queue.id, epoch)
        prompt = partial(self._prompt, queue.id)
        leases = GroupLeases(
            self._scheduler, local.leader.groups, self._lease_ms, replica.log.committed, prompt
        )
        if replica.index >= 2 * EPOCH_GAP:  # It is not the first epoch.
            leases.wait_out_earlier_leases()
        self._served[queue.id] = _ServedStream(epoch, replica, local.leader, leases)
        self._forwarding.lead_stream(queue, local, epoch)
        self.attach(queue).set_local(local.leader)

    def stop_serving(self, queue: Queue) -> None:
        served = self._served.pop(queue.id, None)
        if served is not None:
            served.leases.close()
            self._leaders[queue.id].set_local(None)
            if queue.is_local() and not queue.deleted:
                self._forwarding.forward_to_leader(queue, NO_LEADER, 0)

    def readers_by_node(self, queue: Queue) -> dict[str, int]:
        served = self._served.get(queue.id)
        return {} if served is None else served.leases.readers_by_node()

    def _gather_readers(self, queue_id: int, epoch: int) -> Future:
        nodes = [self._node, *self._links]
        answers = [self._send(queue_id, node, epoch, AwaitReport(), None) for node in nodes]
        gathered = self._scheduler.spawn(wait_all(answers))
        timeout = Timer(self._scheduler, gathered.cancel, steady=True)
        timeout.set(self._scheduler.now_ms + _GATHER_MS)
        gathered.then(timeout.close)
        return gathered

    # Links

    def on_message(self, node: str, queue_id: int, message: StreamMessage) -> None:
        if isinstance(message, Call):
            result = self._run(node, queue_id, message.epoch, message.request)
            if isinstance(message.request, Read) and queue_id in self._served:
                source = self._served[queue_id].replica.body_owner
                self._calls.answer_read(node, message, result, source)
            else:
                self._calls.answer(node, message, result)
        elif not isinstance(message, GroupsChanged):
            self._calls.on_answer(node, message)
        elif queue_id in self._leaders:
            self._leaders[queue_id].members.report_soon()

    def on_link_lost(self, node: str) -> None:
        self._calls.on_link_lost(node)

    def _send(
        self, queue_id: int, node: str, epoch: int, request: Request, result_type: Any
    ) -> Future[Any]:
        if node == self._node:
            return self._run(node, queue_id, epoch, request)
        return self._calls.call(node, queue_id, epoch, request, result_type)

    def _run(self, node: str, queue_id: int, epoch: int, request: Request) -> Future[Any]:
        if isinstance(request, AwaitReport):
            leader = self._leaders.get(queue_id)
            return Future(done=True) if leader is None else leader.members.reported()
        served = self._served.get(queue_id)
        if served is None or served.epoch != epoch:
            return failed(not_found("the stream has changed its leader"))
        if isinstance(request, ReportMembers):
            return self._scheduler.spawn(served.leases.report(node, request.members))
        result = request.run(served.leader)
        return (
            _unless_damaged(result, served.replica) if isinstance(request, Read | Seek) else result
        )

    def _prompt(self, queue_id: int, node: str) -> None:
        if node == self._node:
            self.on_message(node, queue_id, GroupsChanged())
        elif node in self._links:
            self._links[node].send_stream_message(queue_id, GroupsChanged())


def _unless_damaged(read: Future[Any], replica: StreamReplica) -> Future[Any]:
    """Send a read that has found damage on to the next leader, which is about to be elected."""
    result = Future[Any]()

    def on_read() -> None:
        if read.error is not None and replica.is_damaged:
            result.fail(not_found("the stream's leader is damaged"))
        else:
            result.complete_with(read)

    read.then(on_read)
    return result


def _stream_of(queue: Queue) -> Stream:
    assert isinstance(queue.stream, Stream)
    return queue.stream
