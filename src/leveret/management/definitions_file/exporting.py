"""Writes a definitions file as a stream, while the broker keeps running."""

from collections.abc import AsyncGenerator, Iterable, Iterator

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict

from leveret import RABBITMQ_LEVEL
from leveret.broker.binding import Destination
from leveret.broker.definitions.declarations import RESERVED_PREFIX
from leveret.broker.definitions.vhost import VirtualHost
from leveret.management.definitions.schemas import limits_of
from leveret.management.handling.call import Call
from leveret.management.handling.listing import array_chunks
from leveret.management.json_codec import Table, from_table, to_json
from leveret.management.views import definitions
from leveret.management.views.node import Versions
from leveret.management.views.topology import destination_type, queue_type


class _InVhost(Struct, kw_only=True):
    vhost: str | UnsetType = UNSET  # The export of one virtual host leaves this out.


class ExportedVhost(definitions.Metadata, kw_only=True):
    name: str
    metadata: definitions.Metadata
    limits: dict[str, int]


class ExportedQueue(_InVhost):
    name: str
    type: str
    durable: bool
    auto_delete: bool
    arguments: Table


class ExportedExchange(ExportedQueue):
    internal: bool


class ExportedBinding(_InVhost):
    source: str
    destination: str
    destination_type: str
    routing_key: str
    arguments: Table


class _ExportHeader(Versions, kw_only=True):
    rabbit_version: str = RABBITMQ_LEVEL
    explanation: str


class _ClusterHeader(_ExportHeader, kw_only=True):
    rabbitmq_definition_format: str = "cluster"
    original_cluster_name: str


class _VhostHeader(_ExportHeader, kw_only=True):
    rabbitmq_definition_format: str = "single_virtual_host"
    original_vhost_name: str
    description: str
    metadata: definitions.Metadata
    limits: dict[str, int]


class VhostExport(_VhostHeader):
    parameters: list[definitions.Parameter]
    policies: list[definitions.Policy]
    queues: list[ExportedQueue]
    exchanges: list[ExportedExchange]
    bindings: list[ExportedBinding]


class Export(_ClusterHeader):
    users: list[definitions.User]
    vhosts: list[ExportedVhost]
    permissions: list[definitions.Permission]
    topic_permissions: list[definitions.TopicPermission]
    global_parameters: list[definitions.GlobalParameter]
    parameters: list[definitions.Parameter]
    policies: list[definitions.Policy]
    queues: list[ExportedQueue]
    exchanges: list[ExportedExchange]
    bindings: list[ExportedBinding]


async def export_chunks(call: Call, only: VirtualHost | None) -> AsyncGenerator[bytes, None]:
    """Stream the definitions of the virtual host `only`, or with None of the whole broker."""
    broker = call.broker
    vhosts = [vhost for vhost in call.vhosts() if vhost.deletion is None]
    sections: dict[str, Iterable[object]] = {}
    if only is None:
        users, names = definitions.all_users(broker), {vhost.name for vhost in vhosts}
        sections = {
            "users": map(definitions.user_view, users),
            "vhosts": map(_vhost, vhosts),
            "permissions": (
                permission
                for permission in definitions.permissions_of(users)
                if permission.vhost in names
            ),
            "topic_permissions": (
                permission
                for permission in definitions.topic_permissions_of(users)
                if permission.vhost in names
            ),
            "global_parameters": definitions.global_parameters(broker),
        }
    topology = _Topology(vhosts, names_vhost=only is None)
    sections |= {
        "parameters": definitions.parameters_in(broker, vhosts),
        "policies": definitions.policies_in(vhosts, operator=False),
        "queues": topology.queues(),
        "exchanges": topology.exchanges(),
        "bindings": topology.bindings(),
    }
    yield to_json(_header(call, only))[:-1]
    for name, entries in sections.items():
        yield f',"{name}":'.encode()
        async for chunk in array_chunks(call, entries):
            yield chunk
    yield b"}"


def _header(call: Call, only: VirtualHost | None) -> _ExportHeader:
    if only is None:
        name = call.broker.parameters.cluster_name()
        return _ClusterHeader(
            explanation=f"Definitions of cluster '{name}'", original_cluster_name=name
        )
    return _VhostHeader(
        explanation=f"Definitions of virtual host '{only.name}'",
        original_vhost_name=only.name,
        description=only.record.description,
        metadata=definitions.metadata_of(only.record),
        limits=limits_of(only.record),
    )


def _vhost(vhost: VirtualHost) -> ExportedVhost:
    data = definitions.metadata_of(vhost.record)
    return ExportedVhost(
        **asdict(data), name=vhost.name, metadata=data, limits=limits_of(vhost.record)
    )


class _Topology:
    """Yields the queues, exchanges and bindings to export, in that order.

    Definitions can change during an export, so a binding is written only if both its ends were. A
    skipped item is yielded as None, so that the slicer can also pause in a long run of those.
    """

    def __init__(self, vhosts: list[VirtualHost], *, names_vhost: bool) -> None:
        self._vhosts: dict[VirtualHost, str | UnsetType] = {
            vhost: vhost.name if names_vhost else UNSET for vhost in vhosts
        }
        self._written: set[Destination] = set()

    def queues(self) -> Iterator[ExportedQueue | None]:
        for vhost, label in self._vhosts.items():
            for queue in list(vhost.queues.values()):
                is_server_named = queue.name.startswith(
                    RESERVED_PREFIX
                ) or definitions.is_stomp_subscription(queue)
                if queue.exclusive_owner is not None or is_server_named:
                    yield None
                    continue
                self._written.add(queue)
                flags, arguments = (queue.durable, queue.auto_delete), from_table(queue.arguments)
                yield ExportedQueue(queue.name, queue_type(queue), *flags, arguments, vhost=label)

    def exchanges(self) -> Iterator[ExportedExchange]:
        for vhost, label in self._vhosts.items():
            for exchange in list(vhost.exchanges.values()):
                self._written.add(exchange)
                if exchange.name and not exchange.name.startswith(RESERVED_PREFIX):
                    yield ExportedExchange(
                        name=exchange.name,
                        vhost=label,
                        type=exchange.type,
                        durable=exchange.stored,
                        auto_delete=exchange.auto_delete,
                        internal=exchange.internal,
                        arguments=from_table(exchange.arguments),
                    )

    def bindings(self) -> Iterator[ExportedBinding | None]:
        for vhost, label in self._vhosts.items():
            for source in list(vhost.exchanges.values()):
                yield None
                for binding in list(source.bindings.values()):
                    if source not in self._written or binding.destination not in self._written:
                        yield None
                        continue
                    yield ExportedBinding(
                        source=source.name,
                        vhost=label,
                        destination=binding.destination.name,
                        destination_type=destination_type(binding.destination),
                        routing_key=binding.key,
                        arguments=from_table(binding.arguments),
                    )
