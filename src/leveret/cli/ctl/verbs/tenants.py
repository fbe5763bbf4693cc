"""The verb that shows who has the most messages in a queue."""

from leveret.cli.ctl.output import Table
from leveret.cli.ctl.verb import Invocation, Verb
from leveret.cli.errors import ExitStatus
from leveret.cli.text import counted, print_notice


def _list_tenants(call: Invocation) -> Table:
    query = "" if call["count"] is None else f"?count={call.positive('count')}"
    tenants = call.api.get(call.path("queues/{vhost}/{queue}/tenants") + query)
    if unindexed := tenants["messages_unindexed"]:
        print_notice(f"Not counted yet: {counted(unindexed, 'message')}.")
    rows = [[tenant["name"] or "", tenant["messages_ready"]] for tenant in tenants["top"]]
    return Table(["name", "messages_ready"], rows)


VERBS = [
    Verb(
        "list_tenants queue",
        "Show who has the most messages in a queue with x-fair-by",
        "Listing tenants of queue '{queue}' in vhost '{vhost}' ...",
        _list_tenants,
        {"count": None},
        if_not_found=("Queue not found", ExitStatus.UNAVAILABLE),
    ),
]
