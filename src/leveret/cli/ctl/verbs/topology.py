"""Verbs for queues, exchanges and bindings."""

from leveret.cli.api import ApiError
from leveret.cli.ctl.dry_run import DRY_RUN
from leveret.cli.ctl.output import Value, field_table, message, word_list
from leveret.cli.ctl.verb import DerivedColumn, Invocation, Item, Listing, Verb, deleting, putting
from leveret.cli.ctl.verbs.connections import pid_in
from leveret.cli.errors import CommandError, ExitStatus

_QUEUE = "queues/{vhost}/{queue}"
_OFFLINE = ("down", "minority")
_ARGUMENTS = {"arguments": DerivedColumn("arguments", field_table)}


def _names(nodes: list[str] | None) -> Value:
    return word_list(nodes or [])


def _codes(findings: list[Item] | None) -> Value:
    return word_list([finding["code"] for finding in findings or []])


def _pids(nodes: list[str] | None) -> Value:
    return word_list([f"<{node}>" for node in nodes or []])


_QUEUES = Listing(
    "queues/{vhost}",
    "name messages",
    "arguments auto_delete consumer_capacity consumer_utilisation consumers disk_reads disk_writes "
    "durable effective_policy_definition exclusive exclusive_consumer_pid exclusive_consumer_tag "
    "head_message_timestamp leader members memory message_bytes message_bytes_persistent "
    "message_bytes_ram message_bytes_ready message_bytes_unacknowledged messages_persistent "
    "messages_ram messages_ready messages_ready_ram messages_unacknowledged "
    "messages_unacknowledged_ram mirror_pids online operator_policy owner_pid pid policy "
    "slave_pids state synchronised_mirror_pids synchronised_slave_pids type in_sync "
    "messages_delayed moving_to messages_to_copy diagnosis segments first_offset committed_offset "
    "paused delivery_rate",
    {
        **_ARGUMENTS,
        "owner_pid": DerivedColumn("owner_pid_details", pid_in),
        "diagnosis": DerivedColumn("diagnosis", _codes),
        "pid": DerivedColumn("node", lambda node: f"<{node}>"),
        **{
            f"{kind}_pids": DerivedColumn(f"{kind}_nodes", _pids)
            for kind in ("slave", "synchronised_slave", "mirror", "synchronised_mirror")
        },
        **{name: DerivedColumn(name, _names) for name in ("members", "online", "in_sync")},
    },
    filters={
        "online": ("state", lambda state: state not in _OFFLINE),
        "offline": ("state", lambda state: state in _OFFLINE),
    },
)
_EXCHANGES = Listing(
    "exchanges/{vhost}", "name type", "arguments auto_delete durable internal policy", _ARGUMENTS
)
_BINDINGS = Listing(
    "bindings/{vhost}",
    "source_name source_kind destination_name destination_kind routing_key arguments",
    derived={
        **_ARGUMENTS,
        "source_name": DerivedColumn("source"),
        "source_kind": DerivedColumn("source", lambda _: "exchange"),
        "destination_name": DerivedColumn("destination"),
        "destination_kind": DerivedColumn("destination_type"),
    },
)


def _delete_queue(call: Invocation) -> Value:
    ready = call.get(_QUEUE).get("messages_ready", 0)
    conditions = {f"if-{state}": "true" for state in ("empty", "unused") if call[f"if_{state}"]}
    try:
        call.change("DELETE", call.path(_QUEUE), None, **conditions)
    except ApiError as error:
        if error.http_status == 400 and conditions:
            raise CommandError(str(error), ExitStatus.USAGE) from None
        raise
    return message(f"Queue was successfully deleted with {ready} ready messages")


VERBS = [
    Verb(
        "list_queues [column...]",
        "List queues",
        "Timeout: {timeout} seconds ...\nListing queues for vhost {vhost} ...",
        _QUEUES,
        {"online": False, "offline": False, "local": False},
    ),
    Verb(
        "list_exchanges [column...]",
        "List exchanges",
        "Listing exchanges for vhost {vhost} ...",
        _EXCHANGES,
    ),
    Verb(
        "list_bindings [column...]",
        "List bindings",
        "Listing bindings for vhost {vhost}...",
        _BINDINGS,
    ),
    Verb(
        "pause_queue queue",
        "Stop a queue's deliveries, while publishes go on",
        "Pausing queue '{queue}' in vhost '{vhost}' ...",
        putting(_QUEUE + "/pause"),
        if_not_found=("Queue not found", ExitStatus.UNAVAILABLE),
    ),
    Verb(
        "resume_queue queue",
        "Let a paused queue deliver again",
        "Resuming queue '{queue}' in vhost '{vhost}' ...",
        putting(_QUEUE + "/resume"),
        if_not_found=("Queue not found", ExitStatus.UNAVAILABLE),
    ),
    Verb(
        "purge_queue queue",
        "Discard a queue's ready messages",
        "Purging queue '{queue}' in vhost '{vhost}' ...",
        deleting(_QUEUE + "/contents"),
        DRY_RUN,
        if_not_found=("Queue not found", ExitStatus.UNAVAILABLE),
    ),
    Verb(
        "delete_queue queue",
        "Delete a queue and its messages",
        "Deleting queue '{queue}' on vhost '{vhost}' ...",
        _delete_queue,
        {"if_empty": False, "if_unused": False, **DRY_RUN},
        if_not_found=("Queue not found", ExitStatus.USAGE),
    ),
]
