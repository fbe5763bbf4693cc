"""Matches the answers on the replication links with the calls that this node has made."""

from collections import defaultdict
from functools import partial
from itertools import count
from typing import Any

import msgspec

from leveret.broker.errors import RefusalError, ReplyCode, as_refusal, not_found
from leveret.cluster.replication.link import ReplicationLink
from leveret.cluster.replication.stream.entries import stored_chunk
from leveret.cluster.replication.stream_requests import (
    Answer,
    Call,
    ChunksRead,
    Refusal,
    Request,
    StoredChunk,
)
from leveret.message.table import to_bytes, to_text
from leveret.runtime.future import Future, failed
from leveret.storage.bodies import BodyFiles
from leveret.storage.queue.backlog import Backlog
from leveret.storage.store import Store
from leveret.storage.stream.chunk import Chunk

_Read = tuple[list[Chunk], int, int]

_UNSENT_BYTES_MAX = 4 << 20  # Past this, chunks for readers wait, so that entries get through.
_RETRY_MS = 2


class StreamCalls:
    """Makes calls to other nodes, and answers theirs. A call ends with the link that it took."""

    def __init__(self, store: Store, links: dict[str, ReplicationLink]) -> None:
        self._scheduler = store.scheduler
        self._bodies = store.bodies
        self._links = links
        self._ids = count()
        # By node and by id, the future of each unanswered call, and the type of its result.
        self._unanswered: defaultdict[str, dict[int, tuple[Future[Any], Any]]] = defaultdict(dict)
        self._paused = Future(done=True)

    def call(
        self, node: str, queue_id: int, epoch: int, request: Request, result_type: Any
    ) -> Future[Any]:
        link = self._links.get(node)
        if link is None:
            return failed(_unreachable(node))
        call_id, result = next(self._ids), Future[Any]()
        self._unanswered[node][call_id] = result, result_type
        link.send_stream_message(queue_id, Call(call_id, epoch, request))
        return result

    def on_answer(self, node: str, answer: Answer | ChunksRead | Refusal) -> None:
        result, result_type = self._unanswered[node].pop(answer.id)
        if isinstance(answer, Answer):
            result.set_result(msgspec.msgpack.decode(answer.value, type=result_type))
        elif isinstance(answer, ChunksRead):
            chunks = list(map(self._received_chunk, answer.chunks))
            result.set_result((chunks, answer.start_offset, answer.end_offset))
        else:
            refusal = RefusalError(ReplyCode(answer.code), to_text(answer.detail))
            result.fail(refusal.because(answer.cause, **answer.parameters))

    def on_link_lost(self, node: str) -> None:
        for result, _ in self._unanswered.pop(node, {}).values():
            result.fail(_unreachable(node))

    def answer(self, node: str, call: Call, result: Future[Any]) -> None:
        """Send the result of a node's call once it is known."""
        result.then(partial(self._send_answer, node, self._links[node], call.id, result))

    def answer_read(self, node: str, call: Call, result: Future[_Read], source: Backlog) -> None:
        """Send the chunks that a node has asked for, once they are read and the link has room."""
        link = self._links[node]

        def send() -> None:
            if result.error is not None or self._links.get(node) is not link:
                self._send_answer(node, link, call.id, result)
            elif link.output.unsent_bytes() > _UNSENT_BYTES_MAX:
                self._pause().then(send)
                return
            else:
                chunks, start, end = result.result()
                link.send_chunks(
                    ChunksRead(call.id, [*map(stored_chunk, chunks)], start, end), source
                )
            release_files(self._bodies, result)

        result.then(send)

    def _pause(self) -> Future:
        if self._paused.done:
            self._paused = self._scheduler.sleep(_RETRY_MS)
        return self._paused

    def _send_answer(
        self, node: str, link: ReplicationLink, call_id: int, result: Future[Any]
    ) -> None:
        if self._links.get(node) is not link:
            return
        if result.error is None:
            value = msgspec.Raw(msgspec.msgpack.encode(result.result()))
            link.send_stream_message(0, Answer(call_id, value))
        else:
            refusal = as_refusal(result.error)
            why = refusal.code, to_bytes(refusal.detail), refusal.cause, refusal.parameters
            link.send_stream_message(0, Refusal(call_id, *why))

    def _received_chunk(self, stored: StoredChunk) -> Chunk:
        chunk = Chunk(stored.data, 0)
        if stored.file_id:
            chunk.file = self._bodies.files[stored.file_id]
            self._bodies.retain(chunk.file)
        return chunk


def release_files(bodies: BodyFiles, read: Future[_Read]) -> None:
    """Let go of the body files that a finished read has retained for its caller."""
    for chunk in read.result()[0] if read.error is None else []:
        if chunk.file is not None:
            bodies.release(chunk.file)


def _unreachable(node: str) -> RefusalError:
    return not_found(f"node '{node}' cannot be reached")
