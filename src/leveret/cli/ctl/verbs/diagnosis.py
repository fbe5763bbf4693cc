"""The verb that says what is wrong with one queue, or with all."""

import shutil
import sys
import textwrap
from collections.abc import Iterator

from leveret.cli.ctl.output import Table, Value, paragraphs
from leveret.cli.ctl.verb import Invocation, Item, Verb
from leveret.cli.errors import ExitStatus
from leveret.cli.text import printable

_FIELDS = ["severity", "code", "sentence", "parameters"]
_COLUMNS = "?columns=vhost,name,diagnosis"
_INDENT = "    "


def _diagnose(call: Invocation) -> Table | Value:
    if call["queue"] is not None:
        queues, nothing = [call.get("queues/{vhost}/{queue}")], "The queue has no findings."
    else:
        path = call.path("queues/{vhost}" if call["vhost_is_given"] else "queues") + _COLUMNS
        queues = call.api.get(path + ("" if call["all"] else "&needs_attention=true"))
        nothing = "No queue has findings." if call["all"] else "No queue needs attention."
    queues = [queue for queue in queues if queue["diagnosis"]]
    queues.sort(key=lambda queue: queue["diagnosis"][0]["severity"] != "error")
    if call["formatter"] == "table":
        return paragraphs([list(_describe(queue)) for queue in queues] or [[nothing]], queues)
    fields = _FIELDS if call["formatter"] == "json" else _FIELDS[:-1]
    rows = [
        [queue["vhost"], queue["name"], *(finding[field] for field in fields)]
        for queue in queues
        for finding in queue["diagnosis"]
    ]
    return Table(["vhost", "name", *fields], rows)


def _describe(queue: Item) -> Iterator[str]:
    yield f"Queue '{queue['name']}' in vhost '{queue['vhost']}'"
    # In a pipeline a sentence stays on one line, for grep.
    width = min(shutil.get_terminal_size().columns, 100) if sys.stdout.isatty() else sys.maxsize
    for finding in queue["diagnosis"]:
        yield f"  {finding['severity']}: {finding['code']}"
        sentence = printable(finding["sentence"])
        for line in textwrap.wrap(sentence, max(width - len(_INDENT), 20), break_on_hyphens=False):
            yield _INDENT + line


VERBS = [
    Verb(
        "diagnose [queue]",
        "Say what is wrong with a queue, or with all in any virtual host",
        "Asking {where} for its diagnosis ...",
        _diagnose,
        {"all": False},
        if_not_found=("Queue or virtual host not found", ExitStatus.UNAVAILABLE),
    ),
]
