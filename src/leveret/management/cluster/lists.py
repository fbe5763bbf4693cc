"""Builds one list from the items of all nodes.

Each node filters and sorts its own items, and their rows are merged as they arrive. To skip to a
later page, only the keys of the earlier pages are merged. If a node does not answer, this node
lists that node's items from its own definitions.
"""

from __future__ import annotations

import asyncio
import contextlib
import operator
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import replace
from typing import Any

import msgspec

from leveret.cluster.errors import PeerDownError
from leveret.management.cluster.wire import PART_BYTES, ResponsePart, Row, RowRange
from leveret.management.errors import bad_request
from leveret.management.handling import listing as local
from leveret.management.handling.call import Call
from leveret.management.handling.listing import Listing
from leveret.management.json_codec import to_json
from leveret.management.statistics.aggregation import aggregate

# Asks a node for its rows. It raises `PeerDownError` if the node gives none.
Fetch = Callable[[str, RowRange], AsyncGenerator[ResponsePart, None]]

_ROWS_PER_PART = 512
_SUMMED_BYTES_MAX = 64 << 20


async def chunks(fetch: Fetch, call: Call, listing: Listing[Any]) -> AsyncGenerator[bytes, None]:
    """Stream the list of the whole cluster as JSON."""
    listing = replace(listing, items=await local.collect_items(call, listing.items))
    if listing.summed_fields:
        stream = local.list_chunks(call, await _summed(fetch, call, listing))
    else:
        stream = (_page_chunks if "page" in call.query else _all_chunks)(fetch, call, listing)
    async with contextlib.aclosing(stream):
        async for chunk in stream:
            yield chunk


async def local_parts(
    call: Call, listing: Listing[Any], row_range: RowRange, node: str | None = None
) -> AsyncGenerator[ResponsePart, None]:
    """Yield a range of the items that `node` (by default this one) owns, as seen from here."""
    node = node or call.node
    items = await local.items_owned_by(call, listing, node)
    if listing.is_zero is not None:
        items = [item async for item in call.slicer.iterate(items) if not listing.is_zero(item)]
    part, size = ResponsePart(total=len(items)), 0
    items = await local.filtered(call, listing, items)
    part.filtered = len(items)
    items = await local.in_order(call, listing, items, row_range.stop or len(items))
    key_of, present = _key_maker(call, listing), local.presenter(call, listing)
    async for item in call.slicer.iterate(items[row_range.start : row_range.stop]):
        if size > PART_BYTES or len(part.rows) == _ROWS_PER_PART:
            yield part
            part, size = ResponsePart(), 0
        part.rows.append(
            Row(key_of(item), b"" if row_range.keys_only else to_json(present(item)), node)
        )
        size += len(part.rows[-1].json)
    part.is_last = True
    yield part


async def _all_chunks(
    fetch: Fetch, call: Call, listing: Listing[Any]
) -> AsyncGenerator[bytes, None]:
    async with _merging(fetch, call, listing, lambda _: RowRange()) as merge:
        separator = b""
        yield b"["
        while rows := await merge.next_rows():
            yield separator + b",".join([row.json for row in rows])
            separator = b","
        yield b"]"


async def _page_chunks(
    fetch: Fetch, call: Call, listing: Listing[Any]
) -> AsyncGenerator[bytes, None]:
    number, size = local.requested_page(call)
    before, passed = (number - 1) * size, Counter[str]()
    if before:
        async with _merging(
            fetch, call, listing, lambda _: RowRange(stop=before, keys_only=True)
        ) as merge:
            while passed.total() < before and (rows := await merge.next_rows()):
                passed.update([row.node for row in rows[: before - passed.total()]])
    async with _merging(
        fetch, call, listing, lambda node: RowRange(passed[node], passed[node] + size)
    ) as merge:
        page, shown = local.page_of(call, merge.total, merge.filtered), list[Row]()
        while len(shown) < size and (rows := await merge.next_rows()):
            shown += rows[: size - len(shown)]
    page.items, page.item_count = [msgspec.Raw(row.json) for row in shown], len(shown)
    yield to_json(page)


class _Merge:
    """Merges the sorted rows of several nodes, holding one part of each at a time."""

    def __init__(
        self, sources: list[AsyncGenerator[ResponsePart, None]], *, is_reversed: bool
    ) -> None:
        self._buffered: dict[AsyncGenerator[ResponsePart, None], list[Row]] = {
            source: [] for source in sources
        }
        self._is_reversed = is_reversed
        self.total = self.filtered = 0

    async def fill(self) -> None:
        """Refill all empty buffers concurrently, so that slow failures overlap."""
        empty = [source for source, rows in self._buffered.items() if not rows]
        for outcome in await asyncio.gather(*map(self._pull, empty), return_exceptions=True):
            if outcome is not None:
                raise outcome

    async def next_rows(self) -> list[Row]:
        """Return the next rows in order, or an empty list at the end.

        A node's rows may be slightly out of order, since a statistic can change after the sort.
        """
        await self.fill()
        if not self._buffered:
            return []
        least, is_beyond = (max, operator.lt) if self._is_reversed else (min, operator.gt)
        edge, ready = least([rows[-1].key for rows in self._buffered.values()]), list[Row]()
        for rows in self._buffered.values():
            beyond = (index for index, row in enumerate(rows) if is_beyond(row.key, edge))
            cut = len(rows) if rows[-1].key is edge else next(beyond, len(rows))
            ready += rows[:cut]
            del rows[:cut]
        return sorted(ready, key=lambda row: row.key, reverse=self._is_reversed)

    async def _pull(self, source: AsyncGenerator[ResponsePart, None]) -> None:
        async for part in source:
            self.total, self.filtered = self.total + part.total, self.filtered + part.filtered
            if part.rows:
                self._buffered[source] = part.rows
                return
        del self._buffered[source]


@contextlib.asynccontextmanager
async def _merging(
    fetch: Fetch, call: Call, listing: Listing[Any], range_of: Callable[[str], RowRange]
) -> AsyncIterator[_Merge]:
    sources = [_parts_of(fetch, call, listing, node, range_of(node)) for node in call.other_nodes]
    sources.append(local_parts(call, listing, range_of(call.node)))
    try:
        merge = _Merge(sources, is_reversed=call.flag("sort_reverse"))
        await merge.fill()
        yield merge
    finally:
        for source in sources:
            await source.aclose()


async def _parts_of(
    fetch: Fetch, call: Call, listing: Listing[Any], node: str, row_range: RowRange
) -> AsyncGenerator[ResponsePart, None]:
    """Yield a node's rows. If it fails, yield the rest from this node's view of its items."""
    sent: set[object] = set()  # The last part of a key identifies an item that has an owner node.
    try:
        async with contextlib.aclosing(fetch(node, row_range)) as parts:
            async for part in parts:
                if listing.owner_node is not None:
                    sent.update([row.key[-1] for row in part.rows])
                yield part
    except PeerDownError:
        if listing.owner_node is not None:
            async for part in local_parts(call, listing, row_range, node):
                rest = [row for row in part.rows if row.key[-1] not in sent]
                yield ResponsePart(rows=rest) if sent else part


async def _summed(fetch: Fetch, call: Call, listing: Listing[Any]) -> Listing[Any]:
    """Return the listing with other nodes' statistics added to each item.

    Every node has every item. The others send only the items whose statistics there are not zero.
    """
    results: dict[object, list[bytes]] = {}
    size = 0

    async def collect(node: str) -> None:
        nonlocal size
        with contextlib.suppress(PeerDownError):
            async with contextlib.aclosing(fetch(node, RowRange())) as parts:
                async for part in parts:
                    for row in part.rows:
                        results.setdefault(row.key[-1], []).append(row.json)
                        size += len(row.json)
                    if size > _SUMMED_BYTES_MAX:
                        raise bad_request("the answer is too large; ask for fewer names or samples")

    order = listing.order
    assert order is not None

    def view(call: Call, item: Any) -> Any:
        local_view, remote = listing.view(call, item), results.get(_portable(order(item)), [])
        decoded = [msgspec.json.decode(row, type=type(local_view)) for row in remote]
        return aggregate(local_view, decoded, listing.summed_fields)

    await asyncio.gather(*map(collect, call.other_nodes))
    return replace(listing, view=view)


def _key_maker(call: Call, listing: Listing[Any]) -> Callable[[Any], list[Any]]:
    order, column = listing.order, call.query.get("sort")
    value_of = local.getter(call, listing, column or "")
    assert order is not None

    def key_of(item: Any) -> list[Any]:
        position = order(item)
        parts = position if isinstance(position, tuple) else (position,)
        return list(map(_portable, (*local.rank(value_of(item)), *parts) if column else parts))

    return key_of


def _portable(value: object) -> object:
    """Encode text as bytes that sort in the same order, even if the text is not UTF-8."""
    return value.encode(errors="surrogatepass") if isinstance(value, str) else value
