"""The verb that searches the audit log."""

import os
from datetime import UTC, datetime
from urllib.parse import urlencode

from leveret.cli.api import bad_request_exits_with
from leveret.cli.ctl.output import Table, Value, json_text
from leveret.cli.ctl.verb import Invocation, Item, Verb
from leveret.cli.errors import ExitStatus
from leveret.cli.text import print_notice

_FILTERS = ("since", "until", "action", "name", "user", "search")
_FIELDS = [
    "action", "vhost", "name", "messages", "user", "via", "address", "client", "reason", "node",
]  # fmt: skip
_PAGE_SIZE = 1000


def _audit(call: Invocation) -> Table:
    query = {name: call[name] for name in _FILTERS} | {"node": call["recorded_on"]}
    query["vhost"] = call["vhost"] if call["vhost_is_given"] else None
    limit, entries, gaps = call.number("limit"), list[Item](), list[str]()
    while True:
        page = _page(call, query | {"limit": str(min(limit - len(entries), _PAGE_SIZE))})
        entries += page["items"]
        gaps += page["gaps"]
        query["before"] = page["next"]
        if page["next"] is None or len(entries) >= limit:
            break
    for gap in dict.fromkeys(gaps):
        print_notice(f"Warning: this answer may be incomplete: {gap}")
    if page["next"] is not None and not call["quiet"]:
        print_notice("There are older entries; raise --limit to see them.")
    return Table(["time", *_FIELDS, "details"], [_row(entry) for entry in entries])


def _page(call: Invocation, query: dict[str, str | None]) -> Item:
    given = {name: os.fsencode(value) for name, value in query.items() if value is not None}
    with bad_request_exits_with(ExitStatus.USAGE):
        page: Item = call.api.get(f"audit?{urlencode(given)}")
    return page


def _row(entry: Item) -> list[object]:
    time = datetime.fromtimestamp(entry["timestamp"] / 1000, UTC).isoformat(timespec="milliseconds")
    details = Value(json_text(entry["details"]) if entry["details"] else "", entry["details"])
    return [time.replace("+00:00", "Z"), *[entry[field] for field in _FIELDS], details]


VERBS = [
    Verb(
        "audit",
        "List who changed or destroyed what, the newest first",
        "Searching the audit log ...",
        _audit,
        {**dict.fromkeys((*_FILTERS, "recorded_on")), "limit": "100"},
    )
]
