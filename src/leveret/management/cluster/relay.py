"""Sends an API request to other nodes, which run its handler for the same user.

A request is either forwarded to the one node that can answer it, or sent to all nodes so that their
answers can be combined. In the second case, a node that fails is left out. Responses are pulled one
part at a time, so that no node buffers much. `server` is the receiving side.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence
from functools import partial
from typing import Any, TypeVar

import msgspec

from leveret.broker.errors import RefusalError
from leveret.broker.session.session import Session
from leveret.broker.session.subscription import Subscription
from leveret.cluster.errors import PeerDownError
from leveret.cluster.forwarding.client.remote_consumer import RemoteConsumer
from leveret.cluster.node import ClusterNode
from leveret.management.cluster import lists, metrics, wire
from leveret.management.errors import ApiError, missing, node_down
from leveret.management.handling.call import Call, PeerNodes, SharedState
from leveret.management.handling.listing import Listing
from leveret.management.http.routing import Stream, WriteResult
from leveret.management.json_codec import to_json
from leveret.message.table import to_bytes

# This limit is for a very slow node. A silent one loses its link sooner.
_PEER_TIMEOUT_SECONDS = 20
_DISPLAY_PARAMETERS = (
    "columns", "disable_stats", "sort", "sort_reverse", "page", "page_size", "unknown",
)  # fmt: skip

_T = TypeVar("_T")


class Relay(PeerNodes):
    """The other nodes of a cluster, reached over its links."""

    def __init__(self, shared: SharedState, cluster: ClusterNode) -> None:
        self._slicer = shared.slicer
        self._scheduler = shared.broker.scheduler
        self._members = cluster.members
        self._maintenance = cluster.maintenance
        self._forwarding = cluster.forwarding

    def names(self) -> list[str]:
        return sorted(self._members.peers)

    def is_up(self, node: str) -> bool:
        return self._maintenance.is_up(node)

    async def ask(self, node: str, topic: str, question: object, kind: type[_T]) -> _T | None:
        try:
            async with asyncio.timeout(_PEER_TIMEOUT_SECONDS):
                return await self._members.call(node, topic, question, kind)
        except (PeerDownError, RefusalError, TimeoutError):
            return None

    def list_chunks(self, call: Call, listing: Listing[Any]) -> AsyncGenerator[bytes, None]:
        """Stream a list as JSON, with the items of all nodes."""
        fetch = partial(self._fetch, call, all_fields=bool(listing.summed_fields))
        return lists.chunks(fetch, call, listing)

    def metric_chunks(
        self, call: Call, local: AsyncGenerator[bytes, None]
    ) -> AsyncGenerator[bytes, None]:
        remote = {node: self._chunks(call, node) for node in call.other_nodes}
        return metrics.merged({call.node: local} | remote)

    def proxy_sessions(self) -> list[Session]:
        return self._forwarding.proxy_sessions()

    async def standby_consumers(self, consumers: list[Subscription]) -> set[Subscription]:
        by_owner: dict[str, dict[int, Subscription]] = {}
        async for batch in self._slicer.batches(consumers):
            for consumer in batch:
                remote, queue = consumer.remote_consumer, consumer.queue
                if isinstance(remote, RemoteConsumer) and queue.options.single_active_consumer:
                    by_owner.setdefault(queue.owner_node, {})[remote.id] = consumer
        requests = [self.ask(node, wire.STANDBY_TOPIC, None, set[int]) for node in by_owner]
        answers = zip(by_owner.values(), await asyncio.gather(*requests), strict=True)
        return {by_id[key] for by_id, ids in answers for key in by_id.keys() & (ids or ())}

    async def forward(self, call: Call, nodes: Sequence[str], body: list[object]) -> object:
        """Try the nodes in order, and return the first answer that is not 404."""
        request = self._request_for(call, call.info.query, body=to_json(body[0]) if body else b"")
        for node in nodes:
            parts = self._parts(node, request, None)
            try:
                first = await anext(parts)
            except PeerDownError:
                if len(nodes) == 1:
                    raise node_down(node) from None
                continue
            if first.status == 200:
                return Stream[object](_data_of(first, parts))
            await parts.aclose()
            if first.status < 300:
                return WriteResult(first.status == 201)
            if first.status != 404 or len(nodes) == 1:
                raise ApiError(first.status, msgspec.Raw(first.data))
        raise missing()

    async def gather(
        self, call: Call, kind: type[_T], nodes: Sequence[str], query: Sequence[tuple[str, str]]
    ) -> dict[str, _T]:
        """Return the answers that decode. So a field that is new in a release needs a default."""

        async def answer_of(node: str) -> _T | None:
            parts = self._fetch(call, node, all_fields=True, extra_query=query)
            try:
                data = b"".join([part.data async for part in parts])
                return msgspec.json.decode(data or b"null", type=kind)
            except (PeerDownError, msgspec.DecodeError):  # Another release may not decode.
                return None

        results = await asyncio.gather(*map(answer_of, nodes))
        return {
            node: answer for node, answer in zip(nodes, results, strict=True) if answer is not None
        }

    async def _chunks(self, call: Call, node: str) -> AsyncGenerator[bytes, None]:
        """Yield a node's response body, and stop early if the node fails."""
        with contextlib.suppress(PeerDownError):
            async with contextlib.aclosing(self._fetch(call, node)) as parts:
                async for part in parts:
                    yield part.data

    async def _fetch(
        self,
        call: Call,
        node: str,
        row_range: wire.RowRange | None = None,
        *,
        all_fields: bool = False,
        extra_query: Sequence[tuple[str, str]] = (),
    ) -> AsyncGenerator[wire.ResponsePart, None]:
        """Yield a node's response, or raise `PeerDownError` if it cannot give one.

        With `all_fields`, the request is sent without its parameters for columns, order and paging.
        """
        dropped = _DISPLAY_PARAMETERS if all_fields else ()
        query = [pair for pair in call.info.query if pair[0] not in dropped]
        request = self._request_for(call, [*query, *extra_query], row_range=row_range)
        async with contextlib.aclosing(self._parts(node, request, _PEER_TIMEOUT_SECONDS)) as parts:
            async for part in parts:
                if part.status in (400, 401):
                    raise ApiError(part.status, msgspec.Raw(part.data))
                if part.status >= 300:
                    raise PeerDownError(node)
                yield part

    def _request_for(
        self, call: Call, query: Sequence[tuple[str, str]], **fields: Any
    ) -> wire.ForwardedRequest:
        info = call.info
        return wire.ForwardedRequest(
            call.route.method,
            info.raw_path,
            [(to_bytes(name), to_bytes(value)) for name, value in query],
            None if info.reason is None else to_bytes(info.reason),
            wire.Requester.of(call.user, call.broker.users),
            actor=call.actor.encode(),
            **fields,
        )

    async def _parts(
        self, node: str, request: wire.ForwardedRequest, timeout_seconds: float | None
    ) -> AsyncGenerator[wire.ResponsePart, None]:
        async with contextlib.aclosing(
            self._members.call_stream(node, wire.TOPIC, request, wire.ResponsePart)
        ) as parts:
            is_over = False
            while not is_over:
                try:
                    async with asyncio.timeout(timeout_seconds):
                        part = await anext(parts)
                except (TimeoutError, RefusalError):
                    raise PeerDownError(node) from None
                self._scheduler.read_clock()
                is_over = part.is_last
                yield part


async def _data_of(
    first: wire.ResponsePart, rest: AsyncGenerator[wire.ResponsePart, None]
) -> AsyncGenerator[bytes, None]:
    async with contextlib.aclosing(rest):
        yield first.data
        try:
            async for part in rest:
                if part.status != 200:
                    raise ApiError(part.status, msgspec.Raw(part.data))
                yield part.data
        except PeerDownError as error:
            raise node_down(error.name) from None
