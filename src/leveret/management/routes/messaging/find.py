"""Routes that search a virtual host's messages. The code that searches loads on first use."""

from collections.abc import AsyncGenerator

from leveret.broker.inspection.search.where import KEYS, Where, parse_where
from leveret.management.errors import ForwardError, bad_request, missing
from leveret.management.handling.call import Call
from leveret.management.handling.searches import RunningSearch, SearchProgress
from leveret.management.http.routing import Right, Routes, Stream
from leveret.management.json_codec import require_short, to_json
from leveret.management.search.results import (
    Cursor,
    FoundMessage,
    Round,
    SearchResult,
    parse_cursor,
)

_FIND = "/api/find/{vhost}"
_EXPORT_QUERY = ("queue", *KEYS)
_FIND_QUERY = (*_EXPORT_QUERY, "limit", "after", "id", "truncate", "encoding", "typed")
_NO_KEYS = {*_FIND_QUERY, "resume", "room", "names", "scope", "columns", "_"}.difference(KEYS)
_LIMIT_DEFAULT = 1000
_LIMIT_MAX = 10_000

routes = Routes()


@routes.add(f"GET {_FIND}", Right.MANAGEMENT, query=_FIND_QUERY)
async def find_messages(call: Call) -> SearchResult:
    """Search all queues that the user may read, or one, at any depth and without changing any.

    A match meets all the keys that are given. A search with an `id` can be watched and cancelled.
    """
    from leveret.management.search.running import Search

    where, limit = _where_in_query(call), call.integer("limit", _LIMIT_DEFAULT)
    if not 1 <= limit <= _LIMIT_MAX:
        raise bad_request(f"limit must be from 1 to {_LIMIT_MAX}").at("limit")
    if call.is_relayed:
        return await _round_for_peer(call, where)
    start = parse_cursor(call.query["after"]) if call.query.get("after") else Cursor()
    search, running = Search(call, where, start, limit), call.shared.searches
    if "id" not in call.query:
        return await search.run()
    key = _key(call, require_short("an id", call.query["id"], "id"))
    if running.setdefault(key, search.status) is not search.status:
        raise bad_request("a search with this id is still running").at("id")
    try:
        return await search.run()
    finally:
        del running[key]


@routes.add(
    f"GET {_FIND}/export",
    Right.MANAGEMENT,
    query=_EXPORT_QUERY,
    media_type="application/x-ndjson",
)
async def export_messages(call: Call) -> Stream[FoundMessage]:
    """Send every match with its whole body, one on each line, as `leveret publish --json` reads."""
    from leveret.management.search.running import exported_lines

    where = _where_in_query(call)
    if call.is_relayed:
        return Stream(_as_stream(await _round_for_peer(call, where)))
    return Stream(exported_lines(call, where))


@routes.add(f"GET {_FIND}/searches/{{id}}", Right.MANAGEMENT)
async def get_search(call: Call) -> SearchProgress:
    """Show the progress of the user's running search with this id. 404 once it has ended."""
    progress = _running(call).progress
    return SearchProgress(progress.scanned, max(progress.total, progress.scanned), progress.matched)


@routes.add(f"DELETE {_FIND}/searches/{{id}}", Right.MANAGEMENT)
async def cancel_search(call: Call) -> None:
    """Cancel the user's running search with this id, which then answers with what it has found."""
    _running(call).cancelled.set()


def _where_in_query(call: Call) -> Where:
    keys: dict[str, object] = {key: text for key, text in call.query.items() if key not in _NO_KEYS}
    for key in keys:
        if key in ("state", "handle", "handles"):
            keys[key] = ",".join(call.all_values(key))
        elif len(call.all_values(key)) > 1:
            raise bad_request(f"{key[:64]} is given twice; for alternatives, use filter")
    return parse_where(keys, call.broker.scheduler.wall_ms())


async def _round_for_peer(call: Call, where: Where) -> Round:
    from leveret.management.search.node import NodeSearch

    start, room = parse_cursor(call.all_values("resume")[-1]), int(call.all_values("room")[-1])
    return await NodeSearch(call, where, start, room).run()


async def _as_stream(result: Round) -> AsyncGenerator[bytes, None]:
    yield to_json(result)


def _key(call: Call, search_id: str) -> tuple[str, str, str]:
    return call.user.name, call.path["vhost"], search_id


def _running(call: Call) -> RunningSearch:
    """Return the search in the path, or forward the request to the node that leads it."""
    search = call.shared.searches.get(_key(call, call.path["id"]))
    if search is None:
        raise ForwardError(call.other_nodes) if call.other_nodes else missing()
    return search
