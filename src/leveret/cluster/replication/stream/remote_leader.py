"""Carries a node's requests to a stream's leader, and follows that from node to node.

A request is held until it is answered, and is sent again to the next leader, in order. An append is
not: it fails, with all that follow it, and its publisher asks which id to go on from. Otherwise a
later id could get in first, and the repeat of an earlier one would be dropped as a duplicate.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from leveret.broker.errors import RefusalError, ReplyCode, not_found
from leveret.broker.events.actor import Actor
from leveret.broker.queue.queue import Queue
from leveret.broker.stream.groups import GroupMember
from leveret.broker.stream.leader import StreamLeader, StreamStatus, TrackingStatus
from leveret.broker.stream.start import Start
from leveret.cluster.replication import stream_requests as requests
from leveret.cluster.replication.stream.calls import release_files
from leveret.cluster.replication.stream.group_members import GroupMembers
from leveret.cluster.replication.stream_requests import Request
from leveret.message.table import to_bytes
from leveret.runtime.future import Future, failed
from leveret.runtime.scheduler import Timer
from leveret.storage.stream.chunk import Chunk

# Takes a node, an epoch, a request and the type of its result. The future fails with 404 if the
# node does not lead in that epoch, or if the link to it is lost.
Send = Callable[[str, int, Request, Any], Future[Any]]

_HELD_REQUESTS_MAX = 65_536
_RETRY_MS_MIN = 5
_RETRY_MS_MAX = 250


@dataclass(eq=False)
class _PendingRequest:
    """A request that no leader has answered yet."""

    request: Request
    result_type: Any
    result: Future[Any]
    attempt: Future[Any] | None = None  # Set while a leader has the request.


class RemoteLeader(StreamLeader):
    """A stream's leader, wherever in the cluster it is. `StreamLeader` describes the requests."""

    def __init__(self, queue: Queue, send: Send, *, lease_ms: int, timeout_ms: int) -> None:
        self._queue = queue
        self._scheduler = queue.scheduler
        self._send = send
        self._timeout_ms = timeout_ms
        self.node, self.epoch = "", -1
        self._local: StreamLeader | None = None  # Set while this node serves the stream.
        self._is_found = False  # The node has said that it serves the stream.
        self._check: Future[Any] | None = None
        self._searching_since_ms = 0
        self._held: dict[_PendingRequest, None] = {}  # The oldest is first.
        self._retry = Timer(self._scheduler, self._find_leader, steady=True)
        new_id = queue.vhost.context.store.new_id
        self.members = GroupMembers(self._scheduler, lease_ms, new_id, self._report)

    def follow(self, node: str, epoch: int) -> None:
        """Send all requests to the leader of that epoch from now on."""
        had_leader, self.node, self.epoch = bool(self.node), node, epoch
        self._lose_leader()
        if had_leader:  # Those that wait may be behind one that the last leader has failed.
            self._fail_appends()

    def set_local(self, local: StreamLeader | None) -> None:
        """Note that this node has begun to serve the stream, or with None that it has stopped."""
        self._local = local
        if local is None:
            self._lose_leader()
        else:
            self._on_leader_found()

    def close(self) -> None:
        """Fail what is held, since the stream is deleted."""
        self.members.close()
        self._retry.close()
        self._local = self._check = None
        self._fail(list(self._held), not_found(f"no {self._queue.description()}"))

    # `StreamLeader`

    def append(self, publisher: str, data: bytes, at: int, count: int, has_filters: bool) -> Future:
        if self._local is not None:
            return self._local.append(publisher, data, at, count, has_filters)
        return self._call(requests.Append(to_bytes(publisher), data, at, count, has_filters), None)

    def publisher_sequence(self, name: str) -> Future[int | None]:
        return self._call(requests.QueryPublisher(to_bytes(name)), int | None)

    def delete_publisher(self, name: str, actor: Actor) -> Future[bool]:
        return self._call(requests.DeletePublisher(to_bytes(name), actor.encode()), bool)

    def store_offset(self, name: str, offset: int) -> Future:
        return self._call(requests.StoreOffset(to_bytes(name), offset), None)

    def stored_offset(self, name: str) -> Future[int | None]:
        return self._call(requests.QueryOffset(to_bytes(name)), int | None)

    def delete_offset(self, name: str, actor: Actor) -> Future[bool]:
        return self._call(requests.DeleteOffset(to_bytes(name), actor.encode()), bool)

    def join(self, member: GroupMember) -> None:
        self.members.join(member)

    def leave(self, member: GroupMember) -> None:
        self.members.leave(member)

    def seek(self, start: Start) -> Future[int]:
        return self._call(requests.Seek(start.kind, start.value), int)

    def read(self, offset: int) -> Future[tuple[list[Chunk], int, int]]:
        return self._call(requests.Read(offset), None)

    def status(self) -> Future[StreamStatus]:
        return self._call(requests.QueryStatus(), StreamStatus)

    def tracking(self) -> Future[TrackingStatus]:
        return requests.decoded_tracking(
            self._call(requests.QueryTracking(), requests.TrackingTables)
        )

    def truncate(self, before: int, actor: Actor) -> Future[int]:
        return self._call(requests.Truncate(before, actor.encode()), int)

    def _report(self, members: list[requests.MemberReport]) -> Future[list[int]]:
        return self._call(requests.ReportMembers(members), list[int])

    # Held requests

    def _call(self, request: Request, result_type: Any) -> Future[Any]:
        # Publishers limit their own appends, of which none may fail before an earlier one.
        if len(self._held) >= _HELD_REQUESTS_MAX and not isinstance(request, requests.Append):
            detail = f"{_HELD_REQUESTS_MAX} requests wait for {self._queue.description()}"
            return failed(RefusalError(ReplyCode.RESOURCE_ERROR, detail))
        if not self._held:
            self._searching_since_ms = self._scheduler.now_ms
        held = _PendingRequest(request, result_type, Future())
        self._held[held] = None
        if self._is_found:
            self._attempt(held)
        else:
            self._retry.set_if_sooner(self._scheduler.now_ms)
        return held.result

    def _attempt(self, held: _PendingRequest) -> None:
        attempt = held.attempt = self._send(self.node, self.epoch, held.request, held.result_type)
        attempt.then(partial(self._on_answered, held, attempt))

    def _on_answered(self, held: _PendingRequest, attempt: Future[Any]) -> None:
        if held.attempt is not attempt:
            if isinstance(held.request, requests.Read):
                release_files(self._queue.vhost.context.bodies, attempt)
            return
        error = attempt.error
        if isinstance(error, RefusalError) and error.code == ReplyCode.NOT_FOUND:
            self._lose_leader()
        else:
            del self._held[held]
            held.result.complete_with(attempt)

    def _fail(self, requests: list[_PendingRequest], error: RefusalError) -> None:
        for held in requests:
            del self._held[held]
            held.attempt = None
        for held in requests:
            held.result.fail(error)

    # Finding the leader

    def _lose_leader(self) -> None:
        was_found, self._is_found, self._check = self._is_found, False, None
        if self._held:
            self._retry.set(self._scheduler.now_ms + _RETRY_MS_MIN)
        if was_found:
            self._searching_since_ms = self._scheduler.now_ms
            for held in self._held:
                held.attempt = None
            self._fail_appends()

    def _fail_appends(self) -> None:
        appends = [held for held in self._held if isinstance(held.request, requests.Append)]
        self._fail(appends, not_found(f"{self._queue.description()} has lost its leader"))

    def _find_leader(self) -> None:
        """Ask the node that etcd names whether it serves the stream, until requests give up."""
        if self._is_found or not self._held:
            return
        now_ms = self._scheduler.now_ms
        waited_ms = now_ms - self._searching_since_ms
        if waited_ms > self._timeout_ms:
            self._fail(list(self._held), not_found(f"{self._queue.description()} has no leader"))
            return
        self._retry.set(now_ms + min(_RETRY_MS_MIN + waited_ms // 8, _RETRY_MS_MAX))
        if self._check is None:
            check = self._check = self._send(self.node, self.epoch, requests.CheckLeader(), None)
            check.then(partial(self._on_checked, check))

    def _on_checked(self, check: Future[Any]) -> None:
        if check is self._check:
            self._check = None
            if check.error is None:
                self._on_leader_found()

    def _on_leader_found(self) -> None:
        self._is_found, self._check = True, None
        for held in list(self._held):
            if self._is_found and held.attempt is None and held in self._held:
                self._attempt(held)
