"""Filters, sorts and pages a list, selects its columns, and streams it as JSON."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from msgspec import UNSET, Struct
from msgspec.structs import astuple

from leveret.broker.patterns import Pattern, PatternTooSlowError
from leveret.management.errors import bad_request
from leveret.management.handling.call import Call
from leveret.management.json_codec import to_json
from leveret.management.statistics.history import Details

PAGE_SIZE_MAX = 500
_PAGE_SIZE = 100
_COLUMNS_MAX = 200
# Up to this position, a page is selected without sorting the rest of the list.
_SELECTED_MAX = 1000
_CHEAP_BATCH = 128
_COSTLY_BATCH = 8

_NUMBERS = (int, float)

_V = TypeVar("_V")


class Page(Struct, Generic[_V]):
    total_count: int
    filtered_count: int
    item_count: int
    page: int
    page_size: int
    page_count: int
    items: list[_V]


@dataclass(frozen=True)
class Listing(Generic[_V]):
    """A handler's description of a list. An item's view is built only when it is needed."""

    items: Iterable[Any]
    view: Callable[[Call, Any], _V]
    order: Callable[[Any], Any] | None = None  # By default, that of `items`.
    # Readers of the fields that can be had without building the whole view.
    cheap_fields: Mapping[str, Callable[[Any], object]] = field(default_factory=dict)
    columns: list[str] | None = None  # The default for the parameter `columns`.
    predicate: Callable[[Any], bool] | None = None  # A filter that is specific to the route.
    search_text: Callable[[Any], str] | None = None  # For `search`; by default the view's texts.
    # In a cluster, one of the next three says how to merge the nodes' lists. Each needs `order`.
    is_per_node: bool = False  # Each node has different items.
    # All nodes know every item, but only its owner node has its statistics.
    owner_node: Callable[[Any], str] | None = None
    summed_fields: tuple[str, ...] = ()  # All nodes have every item, and these fields are added up.
    is_zero: Callable[[Any], bool] | None = None  # Whether this node adds nothing to those sums.

    def spans_nodes(self) -> bool:
        return self.is_per_node or self.owner_node is not None or bool(self.summed_fields)


def by_names(*names: str) -> str:
    """Join names into a sort key. Unlike a tuple, a string gives the garbage collector no work."""
    return "\0".join(names)


def listed(views: Iterable[_V]) -> Listing[_V]:
    """Return a listing of views that are already built and in order."""
    return Listing(views, lambda _, view: view)


async def list_chunks(call: Call, listing: Listing[object]) -> AsyncGenerator[bytes, None]:
    """Stream this node's items as a JSON array, or as a page if the request asks for one."""
    items = await items_owned_by(call, listing, call.node)
    total = len(items)
    items = await filtered(call, listing, items)
    page = page_of(call, total, len(items)) if "page" in call.query else None
    items = await in_order(call, listing, items, page.page * page.page_size if page else len(items))
    closing = b""
    if page is not None:
        yield to_json(page).removesuffix(b"[]}")
        first = (page.page - 1) * page.page_size
        items, closing = items[first : first + page.page_size], b"}"
    async for chunk in array_chunks(call, map(presenter(call, listing), items)):
        yield chunk
    yield closing


async def collect_items(call: Call, items: Iterable[Any]) -> list[Any]:
    found: list[Any] = []
    async for batch in call.slicer.batches(items, _CHEAP_BATCH):
        found += batch
    return found


async def items_owned_by(call: Call, listing: Listing[object], node: str) -> list[Any]:
    """Return the items whose owner is `node`, or all if the listing's items have no owner."""
    items, owner_of = await collect_items(call, listing.items), listing.owner_node
    if owner_of is None or call.context.cluster is None:
        return items
    rest = set(call.members()) - {node}
    if node == call.node and not call.is_relayed:  # Also take any whose owner has left the cluster.
        return await _kept(call, items, lambda item: owner_of(item) not in rest, 4 * _CHEAP_BATCH)
    return await _kept(call, items, lambda item: owner_of(item) == node, 4 * _CHEAP_BATCH)


async def array_chunks(call: Call, values: Iterable[object]) -> AsyncIterator[bytes]:
    """Stream values as a JSON array, skipping each None."""
    yield b"["
    separator = b""
    async for value in call.slicer.iterate(values):
        if value is not None:
            yield separator + to_json(value)
            separator = b","
    yield b"]"


def select_fields(call: Call, view: object) -> object:
    """Apply the parameters `columns` and `disable_stats` to a single object."""
    return presenter(call, listed([]))(view) if isinstance(view, Struct) else view


async def filtered(call: Call, listing: Listing[object], items: list[Any]) -> list[Any]:
    if listing.predicate is not None:
        items = await _kept(call, items, listing.predicate, _COSTLY_BATCH)
    if search := call.query.get("search", "").lower():
        text_of = listing.search_text or (lambda item: _text_of(listing.view(call, item)))
        size = _CHEAP_BATCH if listing.search_text else _COSTLY_BATCH
        items = await _kept(call, items, lambda item: search in text_of(item).lower(), size)
    wanted = call.query.get("name")
    if not wanted:
        return items
    name_of, lower = getter(call, listing, "name"), wanted.lower()
    # Matching ignores case, with or without a regular expression, as in RabbitMQ.
    pattern = Pattern(f"(?i){wanted}") if call.flag("use_regex") else None

    def matches(item: Any) -> bool:
        name = name_of(item)
        return isinstance(name, str) and (
            pattern.search(name) if pattern else lower in name.lower()
        )

    try:
        return await _kept(call, items, matches, 1 if pattern else _batch_size(listing, "name"))
    except PatternTooSlowError:
        raise bad_request("the pattern in 'name' takes too long to match") from None


async def _kept(
    call: Call, items: list[Any], predicate: Callable[[Any], bool], size: int
) -> list[Any]:
    kept: list[Any] = []
    async for batch in call.slicer.batches(items, size):
        kept += filter(predicate, batch)
    return kept


def _text_of(view: object) -> str:
    values = astuple(view) if isinstance(view, Struct) else ()
    return by_names(*[value for value in values if isinstance(value, str)])


def _batch_size(listing: Listing[object], column: str | None) -> int:
    return _CHEAP_BATCH if not column or column in listing.cheap_fields else _COSTLY_BATCH


async def in_order(
    call: Call, listing: Listing[object], items: list[Any], needed: int
) -> list[Any]:
    """Sort items as the request asks. Any after the first `needed` may be left out."""
    order, column, reverse = listing.order, call.query.get("sort"), call.flag("sort_reverse")
    value_of = getter(call, listing, column or "")
    if order is not None and needed <= _SELECTED_MAX < len(items):
        key = (lambda item: (*rank(value_of(item)), order(item))) if column else order
        return await call.slicer.smallest(
            items, key, needed, reverse=reverse, batch_size=_batch_size(listing, column)
        )
    if order is not None:
        items = await call.slicer.sort(items, order)
    if column:
        items = await call.slicer.sort(items, lambda item: rank(value_of(item)))
    if reverse:
        items.reverse()
    return items


def rank(value: object) -> tuple[int, object]:
    """Return a sort key for a value of any type, since a column of `arguments` may mix types."""
    if isinstance(value, _NUMBERS):
        return 1, value
    if isinstance(value, str):
        return 2, value
    return (0, 0) if value is UNSET else (3, to_json(value))


def requested_page(call: Call) -> tuple[int, int]:
    """Return the number and the size of the page that the request asks for."""
    number, size = call.integer("page", 1), call.integer("page_size", _PAGE_SIZE)
    if not number or not 1 <= size <= PAGE_SIZE_MAX:
        reason = f"Invalid pagination parameters: page number {number}, page size {size}"
        raise bad_request(reason, "invalid_pagination_parameters")
    return number, size


def page_of(call: Call, total: int, count: int) -> Page[object]:
    """Return the requested page without its items, or refuse one that is out of range."""
    number, size = requested_page(call)
    pages = -(-count // size)
    if number > max(pages, 1):
        reason = f"Page out of range, page: {number} page size: {size}, len: {count}"
        raise bad_request(reason, "page_out_of_range")
    shown = min(size, count - (number - 1) * size)
    return Page(total, count, shown, number, size, pages, [])


def getter(call: Call, listing: Listing[object], column: str) -> Callable[[Any], object]:
    path = column.split(".")
    return listing.cheap_fields.get(column) or (
        lambda item: _follow(listing.view(call, item), path)
    )


def presenter(call: Call, listing: Listing[object]) -> Callable[[Any], object]:
    """Return a function that turns an item into its view, with only the requested columns."""
    view, cheap_fields = listing.view, listing.cheap_fields
    columns = [name for name in call.query.get("columns", "").split(",") if name] or listing.columns
    if not columns:
        if call.flag("disable_stats"):
            return lambda item: _without_stats(view(call, item))
        return lambda item: view(call, item)
    if len(columns) > _COLUMNS_MAX or max(name.count(".") for name in columns) > 16:
        raise bad_request("'columns' names too many fields")
    if all(name in cheap_fields and "." not in name for name in columns):
        readers = {name: cheap_fields[name] for name in columns}
        return lambda item: {name: read(item) for name, read in readers.items()}
    tree = _tree([name.split(".") for name in columns])
    return lambda item: _pick(view(call, item), tree)


def _tree(paths: list[list[str]]) -> dict[str, Any]:
    """Turn the paths of columns into nested dicts. An empty dict stands for a whole field."""
    if not all(paths):
        return {}
    heads = dict.fromkeys(path[0] for path in paths)
    return {head: _tree([path[1:] for path in paths if path[0] == head]) for head in heads}


def _pick(value: object, tree: dict[str, Any]) -> object:
    if tree and isinstance(value, list):
        return [_pick(inner, tree) for inner in value]
    if not tree or not isinstance(value, Struct | dict):
        return value
    fields = ((name, _field(value, name)) for name in tree)
    return {name: _pick(inner, tree[name]) for name, inner in fields if inner is not UNSET}


def _follow(value: object, path: list[str]) -> object:
    for name in path:
        value = _field(value, name)
        if value is UNSET:
            break
    return value


def _field(value: object, name: str) -> object:
    if isinstance(value, Struct) and name in value.__struct_encode_fields__:
        return getattr(value, value.__struct_fields__[value.__struct_encode_fields__.index(name)])
    return value.get(name, UNSET) if isinstance(value, dict) else UNSET


def _without_stats(view: object) -> object:
    if not isinstance(view, Struct):
        return view
    names = (name for name in view.__struct_encode_fields__ if name != "message_stats")
    fields = ((name, _field(view, name)) for name in names)
    return {name: value for name, value in fields if not isinstance(value, Details)}
