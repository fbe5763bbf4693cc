"""Verbs that search for messages, export them, and remove or release the matches."""

import shutil
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode

from leveret.cli.ctl.dry_run import DRY_RUN
from leveret.cli.ctl.files import private_file
from leveret.cli.ctl.output import Value, paragraphs
from leveret.cli.ctl.verb import Invocation, Item, Verb
from leveret.cli.ctl.verbs.messages import (
    NO_QUEUE,
    body_lines,
    field_lines,
    flat_properties,
    utc_time,
)
from leveret.cli.ctl.where import WHERE_OPTIONS, required_where_of, where_of
from leveret.cli.errors import CommandError, ExitStatus
from leveret.cli.text import counted, print_notice
from leveret.client.errors import describe_os_error

_SHOWN = 20
_SHOWN_BYTES = 1000
_PROGRESS_SECONDS = 1.0
_HOUR_S = 3600.0


def _query(call: Invocation) -> dict[str, str]:
    return where_of(call) | ({} if call["queue"] is None else {"queue": call["queue"]})


def _find(call: Invocation) -> Value:
    search_id = uuid.uuid4().hex
    query = _query(call) | {"id": search_id}
    if call["id"] is not None and query.setdefault("message_id", call["id"]) != call["id"]:
        raise CommandError("give either ID or --message-id", ExitStatus.USAGE)
    if call["formatter"] != "json":
        query |= {"limit": str(_SHOWN), "truncate": str(_SHOWN_BYTES)}
    query |= {name: call[name] for name in ("limit", "after", "truncate") if call[name] is not None}
    with _showing_progress(call, search_id):
        result = call.api.get(f"{call.path('find/{vhost}')}?{urlencode(query)}")
    for gap in result["gaps"]:
        print_notice(f"Warning: this answer may be incomplete: {gap}")
    found, scanned = len(result["matches"]), counted(result["scanned"], "message")
    summary = [f"Found {found or 'none'} among {scanned}."]
    if result["next"] is not None:
        summary = [f"There are more than {found}. To go on, add --after {result['next']}"]
    return paragraphs([*[list(_describe(match)) for match in result["matches"]], summary], result)


@contextmanager
def _showing_progress(call: Invocation, search_id: str) -> Iterator[None]:
    """Keep a line on the terminal up to date while a search runs."""
    ended, path = threading.Event(), call.path("find/{vhost}/searches/{id}", id=search_id)

    def show() -> None:
        while not ended.wait(_PROGRESS_SECONDS):
            with suppress(CommandError):
                progress = call.api.get(path)
                line = "Searched {scanned:,} of {total:,}, found {matched:,}. Ctrl-C cancels."
                if not ended.is_set():
                    print(
                        "\r\x1b[K" + line.format_map(progress), end="", file=sys.stderr, flush=True
                    )

    if call["quiet"] or sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    threading.Thread(target=show, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _describe(match: Item) -> Iterator[str]:
    state = match["state"].capitalize()
    if match["queue"] is not None:
        yield f"{state} in queue '{match['queue']}'"
    elif "held_by" in match:
        yield f"{state} in exchange '{match['held_by']}'"
    else:
        yield f"{state}: {match['reason']}"
    times = ("arrived_at", "left_at", "due_at", "expires_at")
    fields: Item = {name: utc_time(match[name]) for name in times if match.get(name)}
    for name in ("holder", "consumer"):
        if who := match.get(name):
            tag = f"consumer '{who['consumer_tag']}'" if who.get("consumer_tag") else "a get"
            fields[name] = f"{tag} of user '{who.get('user')}' on {who.get('connection')}"
    fields |= {"exchange": match["exchange"] or "(default)", "routing_key": match["routing_key"]}
    fields |= {name: match[name] for name in ("delivery_count", "handle") if match[name]}
    yield from field_lines(fields | flat_properties(match))
    yield from body_lines(match)


def _export(call: Invocation) -> None:
    path = f"{call.path('find/{vhost}/export')}?{urlencode(_query(call))}"
    if call["file"] == "-":
        with call.api.stream("GET", path) as response:
            shutil.copyfileobj(response, sys.stdout.buffer)
        return
    try:
        with private_file(Path(call["file"])) as file, call.api.stream("GET", path) as response:
            shutil.copyfileobj(response, file)
    except OSError as error:
        problem = f"cannot write {call['file']}: {describe_os_error(error)}"
        raise CommandError(problem, ExitStatus.BAD_DATA) from None


def _selection(call: Invocation, action: str) -> tuple[str, Item]:
    """Return the path and the body of a request that acts on some of a queue's messages."""
    body: Item = {"where": required_where_of(call)}
    if call["count"] is not None:
        body["count"] = call.positive("count")
    kind = "exchanges" if call["delayed_exchange"] else "queues"
    return f"{kind}/{call.path('{vhost}/{queue}')}/{action}", body


def _remove(call: Invocation) -> Value:
    path, body = _selection(call, "remove")
    if call["dry_run"] or call["at_most"] is not None:
        result = call.change("POST", path, body)
    else:
        result = call.api.request_json("POST", path, body)
    return paragraphs([[f"Removed {counted(result['removed'], 'message')}"]], result)


def _release(call: Invocation) -> Value:
    path, body = _selection(call, "release")
    if call["dry_run"]:
        impact = call.api.request_json("POST", f"dry-run/{path}", body)
        text = f"Dry run. {counted(impact['matched'], 'message')} would be released."
        return paragraphs([[text]], impact)
    result = call.api.request_json("POST", path, body)
    return paragraphs([[f"Released {counted(result['released'], 'message')}"]], result)


_SELECTING = WHERE_OPTIONS | {"count": None, "delayed_exchange": False}

VERBS = [
    Verb(
        "find [id]",
        "Search all queues for messages, by their id or other keys",
        "Searching vhost '{vhost}' ...",
        _find,
        WHERE_OPTIONS | {"queue": None, "limit": None, "after": None, "truncate": None},
        if_not_found=NO_QUEUE,
        timeout_s=_HOUR_S,
    ),
    Verb(
        "export_messages file",
        "Write matching messages to a file for 'leveret publish --json'",
        "Exporting messages of vhost '{vhost}' to {file} ...",
        _export,
        WHERE_OPTIONS | {"queue": None},
        if_not_found=NO_QUEUE,
        timeout_s=_HOUR_S,
    ),
    Verb(
        "remove queue",
        "Discard the matching messages of a queue",
        "Removing messages from '{queue}' in vhost '{vhost}' ...",
        _remove,
        _SELECTING | DRY_RUN,
        if_not_found=NO_QUEUE,
        timeout_s=_HOUR_S,
    ),
    Verb(
        "release queue",
        "Make matching delayed messages due at once",
        "Releasing delayed messages of '{queue}' in vhost '{vhost}' ...",
        _release,
        _SELECTING | {"dry_run": False},
        if_not_found=NO_QUEUE,
        timeout_s=_HOUR_S,
    ),
]
