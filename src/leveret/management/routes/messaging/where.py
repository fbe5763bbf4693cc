"""Reads the `where` of a request's body."""

from leveret.broker.inspection.search.where import Where, parse_where
from leveret.management.errors import bad_request, in_field
from leveret.management.handling.call import Call
from leveret.management.json_codec import Table


def where_in_body(call: Call, keys: Table | None, handles: list[str] | None = None) -> Where | None:
    """Parse a body's `where`, with the `handles` beside it. Return None if there is no key."""
    keys = dict(keys or {})
    if handles is not None and keys.setdefault("handles", handles) is not handles:
        raise bad_request("give handles either in where or beside it").at("handles")
    with in_field("where"):
        return parse_where(keys, call.broker.scheduler.wall_ms()) if keys else None
