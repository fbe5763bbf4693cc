"""The route that searches the audit logs of all nodes."""

import re

from msgspec import Struct

from leveret.broker.inspection.times import parse_time_ms
from leveret.management.audit.entries import AuditEntry, id_prefix, storable_text
from leveret.management.audit.search import Search, newest
from leveret.management.errors import bad_request
from leveret.management.handling.call import Call
from leveret.management.http.routing import Right, Routes

_EXACT_FILTERS = ("user", "vhost", "name", "node")
_QUERY = ("since", "until", "action", *_EXACT_FILTERS, "search", "limit", "before")
_LIMIT_DEFAULT = 100
_LIMIT_MAX = 1000
_ID = re.compile(r"\d{13}-[0-9a-f-]{1,64}", re.ASCII)

routes = Routes()


class AuditPage(Struct):
    """Entries, the newest first. If there are more, pass `next` as `before` to get them.

    `gaps` says why entries may be missing, such as a node that did not answer.
    """

    items: list[AuditEntry]
    next: str | None
    complete: bool
    gaps: list[str]


@routes.add("GET /api/audit", Right.ADMINISTRATOR, query=_QUERY)
async def search_audit_log(call: Call) -> AuditPage:
    """List who changed or destroyed what, on all nodes, the newest first."""
    search, audit, gaps = _search_of(call), call.context.audit, []
    try:
        entries = await audit.search(search)
    except OSError as error:
        entries = []
        gaps.append(f"node '{call.node}' cannot read its audit log: {error.strerror}")
    if not audit.is_kept():
        gaps.append(f"node '{call.node}' keeps no audit log, as its settings say")
    if audit.lost():
        gaps.append(f"node '{call.node}' had no room for {audit.lost()} entries")
    pages = await call.gather(AuditPage)
    for node in call.other_nodes:
        if node in pages:
            entries += pages[node].items
            gaps += pages[node].gaps
        elif call.peers.is_up(node) and call.broker.scheduler.peer_clocks.is_outdated(node):
            gaps.append(f"node '{node}' runs an earlier release, which records nothing")
        else:
            gaps.append(f"node '{node}' did not answer, so entries that only it has are missing")
    limit = search.limit - 1
    found = newest(entries, search.limit)
    has_more = len(found) > limit or any(page.next for page in pages.values())
    return AuditPage(found[:limit], found[:limit][-1].id if has_more else None, not gaps, gaps)


def _search_of(call: Call) -> Search:
    """Return the request's search. It asks for one more entry, to learn whether there are more."""
    query = {name: storable_text(value) for name, value in call.query.items() if value}
    limit = call.integer("limit", _LIMIT_DEFAULT)
    if not 1 <= limit <= _LIMIT_MAX:
        raise bad_request(f"limit must be from 1 to {_LIMIT_MAX}")
    since_ms = max(_time_ms(call, "since") or 0, call.context.audit.oldest_kept_ms())
    until_ms = _time_ms(call, "until")
    end_id = "~" if until_ms is None else id_prefix(until_ms + 1)
    if "before" in query:
        if not _ID.fullmatch(query["before"]):
            raise bad_request("before must be the id of an entry")
        end_id = min(end_id, query["before"])
    equal = {name: query[name] for name in _EXACT_FILTERS if name in query}
    action, text = query.get("action", ""), query.get("search", "")
    return Search(id_prefix(since_ms), end_id, limit + 1, equal, action, text)


def _time_ms(call: Call, name: str) -> int | None:
    text = call.query.get(name)
    return parse_time_ms(name, text, call.broker.scheduler.wall_ms()) if text else None
