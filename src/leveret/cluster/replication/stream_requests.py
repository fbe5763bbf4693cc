"""What nodes send each other about a stream, beside its replication.

Each request stands for a method of `StreamLeader`, except `CheckLeader`, `ReportMembers` and
`AwaitReport`. The tags and the order of the fields are on the wire, and never change. Names are
bytes, since a client's need not be UTF-8.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Raw, Struct
from msgspec.structs import astuple

from leveret.broker.events.actor import decode_actor
from leveret.broker.stream.leader import StreamLeader, TrackingStatus
from leveret.broker.stream.start import Start
from leveret.message.table import to_bytes, to_text
from leveret.runtime.future import Future

_T = TypeVar("_T")
_U = TypeVar("_U")


class _Request(Struct, array_like=True):
    def run(self, leader: StreamLeader) -> Future[Any]:
        return Future(done=True)


class CheckLeader(_Request, tag=0):
    """Succeeds once the node serves the stream."""


class Append(_Request, tag=1):
    publisher: bytes
    data: bytes
    at: int
    count: int
    has_filters: bool

    def run(self, leader: StreamLeader) -> Future[Any]:
        return leader.append(
            to_text(self.publisher), self.data, self.at, self.count, self.has_filters
        )


class QueryPublisher(_Request, tag=2):
    name: bytes

    def run(self, leader: StreamLeader) -> Future[Any]:
        return leader.publisher_sequence(to_text(self.name))


class DeletePublisher(_Request, tag=3):
    name: bytes
    actor: bytes

    def run(self, leader: StreamLeader) -> Future[Any]:
        return leader.delete_publisher(to_text(self.name), decode_actor(self.actor))


class StoreOffset(_Request, tag=4):
    name: bytes
    offset: int

    def run(self, leader: StreamLeader) -> Future[Any]:
        return leader.store_offset(to_text(self.name), self.offset)


class QueryOffset(_Request, tag=5):
    name: bytes

    def run(self, leader: StreamLeader) -> Future[Any]:
        return leader.stored_offset(to_text(self.name))


class DeleteOffset(_Request, tag=6):
    name: bytes
    actor: bytes

    def run(self, leader: StreamLeader) -> Future[Any]:
        return leader.delete_offset(to_text(self.name), decode_actor(self.actor))


class Seek(_Request, tag=7):
    kind: int
    value: int

    def run(self, leader: StreamLeader) -> Future[Any]:
        return leader.seek(Start(self.kind, self.value))


class Read(_Request, tag=8):
    offset: int

    def run(self, leader: StreamLeader) -> Future[Any]:
        return leader.read(self.offset)


class QueryStatus(_Request, tag=9):
    def run(self, leader: StreamLeader) -> Future[Any]:
        return leader.status()


class QueryTracking(_Request, tag=10):
    def run(self, leader: StreamLeader) -> Future[Any]:
        return _converted(leader.tracking(), _encode_names)


TrackingTables = list[dict[bytes, int]]


def decoded_tracking(answer: Future[TrackingTables]) -> Future[TrackingStatus]:
    def decode(tables: TrackingTables) -> TrackingStatus:
        return TrackingStatus(*[{to_text(name): table[name] for name in table} for table in tables])

    return _converted(answer, decode)


def _encode_names(tracking: TrackingStatus) -> TrackingTables:
    return [{to_bytes(name): table[name] for name in table} for table in astuple(tracking)]


def _converted(source: Future[_T], convert: Callable[[_T], _U]) -> Future[_U]:
    result = Future[_U]()
    source.then(
        lambda: (
            result.fail(source.error)
            if source.error
            else result.set_result(convert(source.result()))
        )
    )
    return result


class Truncate(_Request, tag=11):
    before: int
    actor: bytes

    def run(self, leader: StreamLeader) -> Future[Any]:
        return leader.truncate(self.before, decode_actor(self.actor))


class MemberReport(Struct, array_like=True):
    """One consumer of a single-active-consumer group."""

    id: int
    group: bytes
    partition: int
    priority: int
    may_deliver: bool  # It is active, or has yet to finish stopping.


class ReportMembers(_Request, tag=12):
    """Lists all the group members on a node. The answer is the ids of those that are active."""

    members: list[MemberReport]


class AwaitReport(_Request, tag=13):
    """Goes from the leader to any node, which answers once it has reported its members anew."""


Request = (
    CheckLeader
    | Append
    | QueryPublisher
    | DeletePublisher
    | StoreOffset
    | QueryOffset
    | DeleteOffset
    | Seek
    | Read
    | QueryStatus
    | QueryTracking
    | Truncate
    | ReportMembers
    | AwaitReport
)


class Call(Struct, array_like=True, tag="Call"):
    """A request to the leader of one epoch."""

    id: int
    epoch: int
    request: Request


class Answer(Struct, array_like=True, tag="Answer"):
    """The result of a call, which only the caller knows how to decode."""

    id: int
    value: Raw


class StoredChunk(Struct, array_like=True):
    """A chunk as its log has it, with the sender's id of its body file if it has one."""

    data: bytes
    file_id: int


class ChunksRead(Struct, array_like=True, tag="Chunks"):
    """The result of a `Read`. Its body files go ahead of it on the link."""

    id: int
    chunks: list[StoredChunk]
    start_offset: int
    end_offset: int


class Refusal(Struct, array_like=True, tag="Refusal"):
    """Says why a call has failed. A node that does not lead in that epoch answers 404."""

    id: int
    code: int
    detail: bytes
    cause: str = ""
    parameters: dict[str, str | int] = {}


class GroupsChanged(Struct, array_like=True, tag="GroupsChanged"):
    """Asks a node to report its members now, since one of them is to start or to stop."""


StreamMessage = Call | Answer | ChunksRead | Refusal | GroupsChanged
