"""Verbs that list the connections, publishers, consumers and groups of streams."""

from collections import Counter, defaultdict
from dataclasses import replace

from leveret.cli.ctl.output import Table, Value, field_table, message
from leveret.cli.ctl.verb import DerivedColumn, Invocation, Item, Listing, Verb
from leveret.cli.ctl.verbs.connections import pid, pid_in
from leveret.cli.ctl.verbs.streams import NO_STREAM, require_group_options
from leveret.cli.errors import CommandError

_VERBOSE = {"verbose": False}
_GROUP: dict[str, str | bool | None] = {"stream": None, "reference": None}
_STREAM_NAME = DerivedColumn("queue", lambda queue: queue["name"])
_OF_CLIENT = {
    "stream": _STREAM_NAME,
    "connection_pid": DerivedColumn("connection_details", pid_in),
    "node": DerivedColumn("connection_details", lambda details: details["node"]),
}


class _Connections(Listing):
    """Counts the subscriptions of each connection, which the API lists separately."""

    def items(self, call: Invocation, path: str) -> list[Item]:
        consumers = call.api.get("stream/consumers?columns=connection_details.name")
        counts = Counter(consumer["connection_details"]["name"] for consumer in consumers)
        connections = call.get(self.template)
        return [each | {"subscriptions": counts[each["name"]]} for each in connections]


class _Groups(Listing):
    """Folds the readers into their groups."""

    def items(self, call: Invocation, path: str) -> list[Item]:
        groups = defaultdict(list)
        for reader in call.get(self.template):
            if reader["activity_status"] != "up":
                groups[reader["queue"]["name"], reader["name"]].append(reader)
        return [
            members[0] | {"stream": stream, "reference": name, "consumers": len(members)}
            for (stream, name), members in groups.items()
        ]


class _GroupConsumers(Listing):
    def items(self, call: Invocation, path: str) -> list[Item]:
        return _members(call)


def _members(call: Invocation) -> list[Item]:
    require_group_options(call)
    members = [
        reader
        for reader in call.get("queues/{vhost}/{stream}/readers")
        if reader["name"] == call["reference"] and reader["activity_status"] != "up"
    ]
    if not members:
        raise CommandError("The group does not exist")
    return members


def _subscription_id(tag: str) -> int | str:
    """Return the id in the tag of a stream client's subscription. Other consumers have a tag."""
    number = tag.removeprefix("stream.subid-")
    return int(number) if number != tag and number.isdecimal() else tag


def _activate(call: Invocation) -> Value:
    """Check that the group exists. Its leader always chooses a consumer by itself."""
    if any(member["activity_status"] == "single_active" for member in _members(call)):
        return message("The group has an active consumer")
    return message("The group is handing over. The next consumer begins once the last has stopped")


def _list_readers(call: Invocation) -> Table:
    one = replace(_READERS, template="queues/{vhost}/{stream}/readers")
    return (_READERS if call["stream"] is None else one)(call)


_CONNECTIONS = _Connections(
    "stream/connections",
    "node conn_name",
    "auth_mechanism client_properties connected_at connection_state frame_max heartbeat host "
    "peer_cert_issuer peer_cert_serial_number peer_cert_subject peer_cert_validity peer_host "
    "peer_port pid port ssl ssl_cipher ssl_hash ssl_key_exchange ssl_protocol subscriptions user "
    "vhost",
    {
        "conn_name": DerivedColumn("name"),
        "pid": DerivedColumn("name", pid),
        "connection_state": DerivedColumn("state"),
        "heartbeat": DerivedColumn("timeout"),
        "client_properties": DerivedColumn("client_properties", field_table),
    },
)
_CONSUMERS = Listing(
    "stream/consumers/{vhost}",
    "subscription_id stream messages_consumed offset offset_lag credits active activity_status "
    "properties",
    "connection_pid node",
    _OF_CLIENT
    | {
        "messages_consumed": DerivedColumn("consumed"),
        "properties": DerivedColumn("properties", field_table),
    },
)
_PUBLISHERS = Listing(
    "stream/publishers/{vhost}",
    "publisher_id stream reference messages_published messages_confirmed messages_errored",
    "connection_pid node",
    _OF_CLIENT
    | {f"messages_{name}": DerivedColumn(name) for name in ("published", "confirmed", "errored")},
)
_CONNECTION_NAME = DerivedColumn("channel_details", lambda details: details["connection_name"])
_READERS = Listing(
    "stream/readers/{vhost}",
    "stream name protocol activity_status next_offset lag node connection_name",
    derived={
        "stream": _STREAM_NAME,
        "node": DerivedColumn("channel_details", lambda details: details["node"]),
        "connection_name": _CONNECTION_NAME,
    },
)
_GROUPS = _Groups("stream/readers/{vhost}", "stream reference partition_index consumers")
_GROUP_CONSUMERS = _GroupConsumers(
    "stream/readers/{vhost}",
    "subscription_id connection_name state",
    derived={
        "subscription_id": DerivedColumn("consumer_tag", _subscription_id),
        "connection_name": _CONNECTION_NAME,
        "state": DerivedColumn(
            "activity_status",
            lambda status: f"{'waiting' if status == 'waiting' else 'active'} (connected)",
        ),
    },
)

VERBS = [
    Verb(
        "list_stream_readers [stream]",
        "List the consumers of streams over all protocols, with their lag",
        "Listing stream readers in vhost {vhost} ...",
        _list_readers,
        if_not_found=NO_STREAM,
    ),
    Verb(
        "list_stream_connections [column...]",
        "List the connections of the stream protocol",
        "Listing stream connections ...",
        _CONNECTIONS,
        _VERBOSE,
    ),
    Verb(
        "list_stream_consumers [column...]",
        "List the consumers of the stream protocol",
        "Listing stream consumers in vhost {vhost} ...",
        _CONSUMERS,
        _VERBOSE,
    ),
    Verb(
        "list_stream_publishers [column...]",
        "List the publishers of the stream protocol",
        "Listing stream publishers in vhost {vhost} ...",
        _PUBLISHERS,
        _VERBOSE,
    ),
    Verb(
        "list_stream_consumer_groups [column...]",
        "List the groups of single active consumers",
        "Listing stream consumer groups in vhost {vhost} ...",
        _GROUPS,
        _VERBOSE,
    ),
    Verb(
        "list_stream_group_consumers [column...]",
        "List the consumers of one group",
        "Listing group consumers in vhost {vhost} ...",
        _GROUP_CONSUMERS,
        _GROUP | _VERBOSE,
        if_not_found=NO_STREAM,
    ),
    Verb(
        "activate_stream_consumer",
        "Say whether a group has an active consumer",
        "Checking the group in vhost {vhost} ...",
        _activate,
        _GROUP,
        if_not_found=NO_STREAM,
    ),
]
