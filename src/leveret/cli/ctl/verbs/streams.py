"""Verbs that change a stream, or show its replicas and its tracking. Most are rabbitmq-streams'."""

import re

from leveret.cli.conf import values
from leveret.cli.ctl.dry_run import DRY_RUN
from leveret.cli.ctl.output import Table, Value, message
from leveret.cli.ctl.verb import Invocation, Listing, Verb, deleting
from leveret.cli.errors import CommandError, ExitStatus

NO_STREAM = ("The stream does not exist", ExitStatus.UNAVAILABLE)

_STREAM = "queues/{vhost}/{stream}"
_OFFSET = _STREAM + "/offsets/{reference}"
_TRACKING = "stream/{vhost}/{stream}/tracking"
_SUPER_STREAM = "stream/super-streams/{vhost}/{name}"
_MEMBERS = "queues/quorum/{vhost}/{stream}/replicas"
_NO_NAME = ("The stream does not exist, or does not have that name", ExitStatus.UNAVAILABLE)
_NO_MEMBER = ("Stream or node not found", ExitStatus.UNAVAILABLE)
_PARTITIONS = 3
_SUPER_STREAM_OPTIONS = (
    "partitions", "binding_keys", "routing_keys", "max_length_bytes", "max_age",
    "stream_max_segment_size_bytes", "leader_locator", "initial_cluster_size",
)  # fmt: skip
_DURATION = re.compile(
    r"P(?:(\d+)Y)?(?:(\d+)M)?(?:(\d+)D)?(?:T(?:(\d+)H)?(?:(\d+)M)?(?:(\d+)S)?)?", re.ASCII
)
_DURATION_SECONDS = (365 * 86_400, 30 * 86_400, 86_400, 3600, 60, 1)
_REPLICAS = Listing(
    _STREAM + "/replicas",
    "role node epoch offset committed_offset committed_chunk_id first_offset readers segments",
)


def require_group_options(call: Invocation) -> None:
    if not call["stream"] or not call["reference"]:
        raise CommandError("give both --stream and --reference", ExitStatus.USAGE)


def _add_super_stream(call: Invocation) -> Value:
    keys = call["binding_keys"] or call["routing_keys"]
    if keys and call["partitions"]:
        raise CommandError("give --partitions or --binding-keys, but not both", ExitStatus.USAGE)
    count = _PARTITIONS if call["partitions"] is None else call.positive("partitions")
    layout = {"binding-keys": keys} if keys else {"partitions": count}
    call.put(_SUPER_STREAM, layout | {"arguments": _partition_arguments(call)})
    return message(f"Super stream {call['name']} has been created")


def _partition_arguments(call: Invocation) -> dict[str, object]:
    arguments: dict[str, object] = {}
    for option in ("max_length_bytes", "stream_max_segment_size_bytes"):
        name = option.replace("_", "-")
        try:
            if call[option] is not None:
                arguments[name] = values.size(call[option])
        except ValueError as error:
            raise CommandError(f"--{name}: {error}", ExitStatus.USAGE) from None
    if call["max_age"] is not None:
        arguments["max-age"] = _age(call["max_age"])
    if call["leader_locator"] is not None:
        arguments["queue-leader-locator"] = call["leader_locator"]
    if call["initial_cluster_size"] is not None:
        arguments["initial-cluster-size"] = call.positive("initial_cluster_size")
    return arguments


def _age(text: str) -> str:
    """Convert an ISO 8601 duration such as PT10M30S. The broker judges anything else."""
    match = _DURATION.fullmatch(text)
    if match is None:
        return text
    parts = zip(match.groups("0"), _DURATION_SECONDS, strict=True)
    return f"{sum(int(amount) * seconds for amount, seconds in parts)}s"


def _delete_super_stream(call: Invocation) -> Value:
    call.delete(_SUPER_STREAM)
    return message(f"Super stream {call['name']} has been deleted")


def _stream_status(call: Invocation) -> Table:
    if not call["tracking"]:
        return _REPLICAS(call)
    rows = _tracking_rows(call, {"offsets": "offset", "writers": "sequence"})
    return Table(["type", "reference", "value"], rows)


def _list_tracking(call: Invocation) -> Table:
    chosen = [kind for kind in ("all", "offset", "writer") if call[kind]]
    if len(chosen) > 1:
        raise CommandError("give only one of --all, --offset and --writer", ExitStatus.USAGE)
    kinds = ["offset", "writer"] if chosen in ([], ["all"]) else chosen
    rows = _tracking_rows(call, {f"{kind}s": kind for kind in kinds})
    return Table(["type", "name", "tracking_value"], rows)


def _tracking_rows(call: Invocation, types: dict[str, str]) -> list[list[object]]:
    tracking = call.get(_TRACKING)
    return [[kind, *pair] for key, kind in types.items() for pair in sorted(tracking[key].items())]


def _add_replica(call: Invocation) -> None:
    call.get(_REPLICAS.template)  # This refuses a queue of another type.
    call.api.send("POST", call.path(f"{_MEMBERS}/add"), {"node": call["member"]})


def _delete_replica(call: Invocation) -> None:
    call.get(_REPLICAS.template)
    call.api.send("DELETE", call.path(f"{_MEMBERS}/delete"), {"node": call["member"]})


def _restart(call: Invocation) -> Value:
    """Move the leader if that is asked for. A stream has no process that could be restarted."""
    replicas, preferred = call.get(_REPLICAS.template), call["preferred_leader_node"]
    leader = next((each["node"] for each in replicas if each["role"] == "writer"), None)
    if preferred and preferred != leader:
        call.api.send("POST", call.path(f"{_STREAM}/promote"), {"node": preferred})
    elif leader is None:
        raise CommandError("The stream has no leader; see 'leveretctl diagnose'")
    return message(f"The leader is {preferred or leader}")


def _coordinator_status(call: Invocation) -> Table:
    """List the nodes. No one of them coordinates streams, since etcd does."""
    nodes = call.get("nodes?columns=name,running")
    return Table(["node", "running"], [[node["name"], node["running"]] for node in nodes])


def _reset_offset(call: Invocation) -> Value:
    require_group_options(call)
    if call["reference"] not in call.get(_TRACKING)["offsets"]:
        raise CommandError("There is no stored offset for this reference, no need to reset")
    call.put(_OFFSET, {"offset": 0})
    return message("Done")


def _truncate(call: Invocation) -> Value:
    call.change("POST", call.path(f"{_STREAM}/truncate"), {"before": call["before"]})
    return message(f"The stream now begins at offset {call.get(_STREAM).get('first_offset')}")


VERBS = [
    Verb(
        "stream_status stream",
        "Show the replicas of a stream",
        "Status of stream {stream} in vhost {vhost} ...",
        _stream_status,
        {"tracking": False},
        if_not_found=NO_STREAM,
    ),
    Verb(
        "truncate_stream stream before",
        "Discard the messages before an offset, an age or a time",
        "Truncating stream {stream} in vhost {vhost} before {before} ...",
        _truncate,
        DRY_RUN,
        if_not_found=NO_STREAM,
    ),
    Verb(
        "list_stream_tracking stream",
        "List a stream's stored offsets and publishers' ids",
        "Listing tracking information for stream {stream} in vhost {vhost} ...",
        _list_tracking,
        {"all": False, "offset": False, "writer": False},
        if_not_found=NO_STREAM,
    ),
    Verb(
        "list_stream_offsets stream",
        "List a stream's stored offsets, with their lag",
        "Listing stored offsets of stream {stream} in vhost {vhost} ...",
        Listing(f"{_STREAM}/offsets", "name offset lag group_members"),
        if_not_found=NO_STREAM,
    ),
    Verb(
        "set_stream_offset stream reference start",
        "Make a consumer resume at first, next, an offset, an age or a time",
        "Setting {reference} of stream {stream} in vhost {vhost} to resume at {start} ...",
        lambda call: call.put(_OFFSET, {"start": call["start"]}),
        DRY_RUN,
        if_not_found=NO_STREAM,
    ),
    Verb(
        "reset_offset",
        "Set a stored offset to 0",
        "Resetting stored offset in vhost {vhost} ...",
        _reset_offset,
        {"stream": None, "reference": None, **DRY_RUN},
        if_not_found=NO_STREAM,
    ),
    Verb(
        "delete_stream_offset stream reference",
        "Forget a stored offset",
        "Deleting stored offset {reference} of stream {stream} in vhost {vhost} ...",
        deleting(_OFFSET),
        DRY_RUN,
        if_not_found=_NO_NAME,
    ),
    Verb(
        "delete_stream_publisher stream reference",
        "Forget a publisher's highest id",
        "Deleting publisher {reference} of stream {stream} in vhost {vhost} ...",
        deleting(_STREAM + "/publishers/{reference}"),
        DRY_RUN,
        if_not_found=_NO_NAME,
    ),
    Verb(
        "add_super_stream name",
        "Create a super stream",
        "Adding a super stream in vhost {vhost} ...",
        _add_super_stream,
        dict.fromkeys(_SUPER_STREAM_OPTIONS),
    ),
    Verb(
        "delete_super_stream name",
        "Delete a super stream with its partitions",
        "Deleting a super stream in vhost {vhost} ...",
        _delete_super_stream,
        DRY_RUN,
        if_not_found=("The super stream does not exist", ExitStatus.UNAVAILABLE),
    ),
    Verb(
        "add_replica stream member",
        "Give a stream a replica on a node",
        "Adding a replica of stream {stream} in vhost {vhost} on node {member} ...",
        _add_replica,
        if_not_found=_NO_MEMBER,
    ),
    Verb(
        "delete_replica stream member",
        "Remove a stream's replica on a node",
        "Deleting the replica of stream {stream} in vhost {vhost} on node {member} ...",
        _delete_replica,
        if_not_found=_NO_MEMBER,
    ),
    Verb(
        "restart_stream stream",
        "Show a stream's leader, or move it to a preferred node",
        "Checking the leader of stream {stream} in vhost {vhost} ...",
        _restart,
        {"preferred_leader_node": None},
        if_not_found=_NO_MEMBER,
    ),
    Verb(
        "coordinator_status",
        "List the nodes that can hold streams",
        "Leveret has no stream coordinator. Listing nodes ...",
        _coordinator_status,
    ),
]
