"""Puts a request to other nodes, which run its handler for the same user and for themselves only.

A request either belongs to one node, and is forwarded, or needs a share from each. A node that
cannot give its share is left out. An answer is pulled a part at a time, so no node holds much.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import msgspec

from leveret.broker.errors import RefusalError
from leveret.broker.inspection.contents import QueueContents, contents_of
from leveret.broker.session.subscription import Subscription
from leveret.cluster.errors import PeerDownError
from leveret.cluster.forwarding.client.remote_consumer import PeerConsumer
from leveret.cluster.membership.peer import Peer
from leveret.cluster.node import ClusterNode
from leveret.management.cluster import lists, metrics
from leveret.management.cluster.errands import (
    PART_BYTES,
    STANDBY_TOPIC,
    TOPIC,
    Asker,
    Errand,
    Part,
    Window,
)
from leveret.management.errors import ApiError, from_refusal, missing, node_down, unavailable
from leveret.management.handling.call import Asked, Call, Shared
from leveret.management.handling.listing import Listing, list_chunks, narrowed
from leveret.management.http import guard
from leveret.management.http.routing import Router, Stored, Stream
from leveret.management.impact import census
from leveret.management.json_codec import from_json, to_json
from leveret.message.table import to_bytes, to_text

# A node that falls silent loses its link sooner. This is for one that is merely very slow.
_SHARE_SECONDS = 20
_PRESENTATION = ("columns", "disable_stats", "sort", "sort_reverse", "page", "page_size", "unknown")

_T = TypeVar("_T")


class Relay:
    def __init__(
        self,
        shared: Shared,
        cluster: ClusterNode,
        router: Router,
        handle: Callable[[Call, list[object]], Awaitable[object]],
    ) -> None:
        self._shared = shared
        self._members = cluster.members
        self._router = router
        self._handle = handle
        self.is_ready = False  # To answer for others.
        cluster.members.handle(TOPIC, Errand, self._serve)
        cluster.members.handle(
            STANDBY_TOPIC,
            type(None),
            lambda peer, _: cluster.forwarding.standby_consumers(peer.name),
        )
        cluster.members.handle(
            census.CONTENTS_TOPIC, list[int], partial(_contents, cluster), in_step=True
        )
        cluster.members.handle(
            census.FOOTPRINT_TOPIC,
            census.ClientFilter,
            lambda _, wanted: census.own_footprint(shared.context.broker, wanted),
        )

    async def ask(self, node: str, topic: str, question: object, kind: type[_T]) -> _T | None:
        """Return a node's answer, or None if it is down, too slow, or too old for the topic."""
        try:
            async with asyncio.timeout(_SHARE_SECONDS):
                return await self._members.call(node, topic, question, kind)
        except (PeerDownError, RefusalError, TimeoutError):
            return None

    def others(self) -> list[str]:
        return sorted(self._members.peers)

    def list_chunks(self, call: Call, listing: Listing[Any]) -> AsyncGenerator[bytes, None]:
        return lists.chunks(self, call, listing)

    def metric_chunks(
        self, call: Call, own: AsyncGenerator[bytes, None]
    ) -> AsyncGenerator[bytes, None]:
        theirs = {node: self._chunks(call, node) for node in call.others}
        return metrics.merged({call.node: own} | theirs)

    async def on_standby(self, consumers: list[Subscription]) -> set[Subscription]:
        """Of consumers of other nodes' queues, those that wait behind a single active one."""
        homes = sorted({consumer.queue.owner_node for consumer in consumers})
        feeds = dict(
            zip(homes, await asyncio.gather(*map(self._standby_feeds, homes)), strict=True)
        )
        return {
            each
            for each in consumers
            if isinstance(each.remote_consumer, PeerConsumer)
            and each.remote_consumer.id in feeds[each.queue.owner_node]
        }

    async def _standby_feeds(self, home: str) -> set[int]:
        return await self.ask(home, STANDBY_TOPIC, None, set[int]) or set()

    async def forward(self, call: Call, nodes: Sequence[str], body: list[object]) -> object:
        """The answer of the first that does not say 404."""
        errand = self._errand(call, call.asked.query, body=to_json(body[0]) if body else b"")
        for node in nodes:
            parts = self._parts(node, errand, None)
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
                return Stored(first.status == 201)
            if first.status != 404 or len(nodes) == 1:
                raise ApiError(first.status, msgspec.Raw(first.data))
        raise missing()

    async def gather(
        self, call: Call, kind: type[_T], nodes: Sequence[str], more: Sequence[tuple[str, str]]
    ) -> dict[str, _T]:
        async def share_of(node: str) -> _T | None:
            parts = self.share(call, node, is_plain=True, more=more)
            try:
                data = b"".join([part.data async for part in parts])
                return msgspec.json.decode(data or b"null", type=kind)
            except (PeerDownError, msgspec.DecodeError):  # The latter from another release.
                return None

        shares = await asyncio.gather(*map(share_of, nodes))
        return {node: share for node, share in zip(nodes, shares, strict=True) if share is not None}

    async def _chunks(self, call: Call, node: str) -> AsyncGenerator[bytes, None]:
        """Of a node's share, for as long as it answers."""
        with contextlib.suppress(PeerDownError):
            async with contextlib.aclosing(self.share(call, node)) as parts:
                async for part in parts:
                    yield part.data

    async def share(
        self,
        call: Call,
        node: str,
        window: Window | None = None,
        is_plain: bool = False,
        more: Sequence[tuple[str, str]] = (),
    ) -> AsyncGenerator[Part, None]:
        """Raises PeerDownError if it has none to give. A plain one has every field."""
        query = [pair for pair in call.asked.query if not is_plain or pair[0] not in _PRESENTATION]
        errand = self._errand(call, [*query, *more], window=window)
        async with contextlib.aclosing(self._parts(node, errand, _SHARE_SECONDS)) as parts:
            async for part in parts:
                if part.status in (400, 401):
                    raise ApiError(part.status, msgspec.Raw(part.data))
                if part.status >= 300:
                    raise PeerDownError(node)
                yield part

    def _errand(self, call: Call, query: Sequence[tuple[str, str]], **more: Any) -> Errand:
        asked = call.asked
        return Errand(
            call.route.method,
            asked.raw_path,
            [(to_bytes(name), to_bytes(value)) for name, value in query],
            None if asked.reason is None else to_bytes(asked.reason),
            Asker.of(call.user, call.broker.users),
            **more,
        )

    async def _parts(
        self, node: str, errand: Errand, seconds: float | None
    ) -> AsyncGenerator[Part, None]:
        async with contextlib.aclosing(
            self._members.call_stream(node, TOPIC, errand, Part)
        ) as parts:
            is_over = False
            while not is_over:
                try:
                    async with asyncio.timeout(seconds):
                        part = await anext(parts)
                except (TimeoutError, RefusalError):
                    raise PeerDownError(node) from None
                self._shared.context.broker.scheduler.read_clock()
                is_over = part.is_last
                yield part

    async def _serve(self, peer: Peer, errand: Errand) -> AsyncGenerator[Part, None]:
        try:
            async with contextlib.aclosing(self._answer(errand)) as parts:
                async for part in parts:
                    yield part
        except (ApiError, RefusalError) as error:
            failure = error if isinstance(error, ApiError) else from_refusal(error)
            yield Part(failure.status, to_json(failure.body), is_last=True)

    async def _answer(self, errand: Errand) -> AsyncGenerator[Part, None]:
        if not self.is_ready:
            raise unavailable(f"node '{self._members.local_name}' is starting or stopping")
        route, path = self._router.find(errand.method, errand.path)
        query = [(to_text(name), to_text(value)) for name, value in errand.query]
        reason = None if errand.reason is None else to_text(errand.reason)
        user = errand.asker.user_in(self._shared.context.broker.users)
        call = Call(self._shared, Asked(errand.path, query, reason), route, path, user)
        guard.require_right(call)
        body = [from_json(errand.body, route.body_type())] if errand.body else []
        answer = await self._handle(call, body)
        if isinstance(answer, Listing) and errand.window is not None:
            parts = lists.own_parts(call, answer, errand.window)
        elif isinstance(answer, Listing | Stream):
            parts = _cut(answer.chunks if isinstance(answer, Stream) else list_chunks(call, answer))
        elif answer is None or isinstance(answer, Stored):
            yield Part(201 if answer and answer.is_new else 204, is_last=True)
            return
        else:
            parts = _cut(_only(to_json(narrowed(call, answer))))
        async with contextlib.aclosing(parts):
            async for part in parts:
                yield part


def _contents(cluster: ClusterNode, peer: Peer, ids: list[int]) -> list[QueueContents | None]:
    queues = map(cluster.forwarding.all_queues.get, ids)
    return [None if queue is None else contents_of(queue) for queue in queues]


async def _only(data: bytes) -> AsyncGenerator[bytes, None]:
    yield data


async def _cut(chunks: AsyncGenerator[bytes, None]) -> AsyncGenerator[Part, None]:
    unsent = bytearray()
    async with contextlib.aclosing(chunks):
        async for chunk in chunks:
            unsent += chunk
            while len(unsent) > PART_BYTES:
                yield Part(data=bytes(unsent[:PART_BYTES]))
                del unsent[:PART_BYTES]
    yield Part(data=bytes(unsent), is_last=True)


async def _data_of(first: Part, rest: AsyncGenerator[Part, None]) -> AsyncGenerator[bytes, None]:
    async with contextlib.aclosing(rest):
        yield first.data
        try:
            async for part in rest:
                if part.status != 200:
                    raise ApiError(part.status, msgspec.Raw(part.data))
                yield part.data
        except PeerDownError as error:
            raise node_down(error.name) from None
