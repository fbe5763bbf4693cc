"""Adds MQTT to a broker. Its code is imported only if a port is set, or a session may come here."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

from msgspec import Meta, Struct

from leveret.broker.broker import Broker
from leveret.broker.endpoint import CertificateField
from leveret.broker.queue.queue import Queue
from leveret.plugin import Connection, Link, Registry, Runtime

_Bytes = Annotated[int, Meta(ge=0, le=1 << 40)]


class Settings(Struct, forbid_unknown_fields=True):
    """The plugin's settings, which docs/mqtt.md describes."""

    retained_bytes_max: _Bytes = 256 << 20
    session_bytes_max: _Bytes = 256 << 20
    # The highest value means that a session never expires, as in MQTT 5.
    session_expiry_seconds_max: Annotated[int, Meta(ge=1, le=0xFFFFFFFF)] = 0xFFFFFFFF
    replicate_sessions: bool = True
    disconnect_on_unauthorized: bool = True
    client_id_header: bool = False
    client_id_from: Literal["distinguished_name", "subject_alternative_name"] | None = None
    client_id_san_type: Literal["dns", "ip", "email", "uri"] = "dns"
    client_id_san_index: Annotated[int, Meta(ge=0)] = 0

    def client_id_field(self) -> CertificateField | None:
        if self.client_id_from is None:
            return None
        return CertificateField(
            self.client_id_from, self.client_id_san_type, self.client_id_san_index
        )


def setup(registry: Registry) -> None:
    settings = registry.settings(Settings)
    if not registry.ports:
        registry.on_start(partial(_start_once_needed, settings))
        return
    open_connection: Callable[[Link], Connection]

    def prepare(runtime: Runtime) -> None:
        nonlocal open_connection
        open_connection = start(settings, runtime)

    def connect(broker: Broker, link: Link) -> Connection:
        return open_connection(link)

    registry.on_start(prepare)
    registry.add_protocol("mqtt", connect, websocket_subprotocols=("mqtt", "mqttv3.1"))


def start(settings: Settings, runtime: Runtime) -> Callable[[Link], Connection]:
    """Restore MQTT's state on a node, and return what opens a connection there."""
    from leveret.protocols.mqtt.connection import MqttConnection
    from leveret.protocols.mqtt.state.options import MqttOptions
    from leveret.protocols.mqtt.state.vhosts import MqttState

    state = MqttState(
        runtime.broker,
        retained_bytes=settings.retained_bytes_max,
        session_bytes=settings.session_bytes_max,
        expiry_seconds_max=settings.session_expiry_seconds_max,
        options=MqttOptions(
            client_id_field=settings.client_id_field(),
            client_id_header=settings.client_id_header,
            disconnect_on_unauthorized=settings.disconnect_on_unauthorized,
            replicate_sessions=settings.replicate_sessions,
        ),
    )
    open_connection: Callable[[Link], Connection] = partial(MqttConnection, state)
    if runtime.peers is not None:
        from leveret.protocols.mqtt.cluster.coordinator import ClusterCoordinator

        state.coordinator = coordinator = ClusterCoordinator(runtime, runtime.peers, state)
        open_connection = coordinator.connect
    state.start()
    return open_connection


def _start_once_needed(settings: Settings, runtime: Runtime) -> None:
    """Start on a node without a port when the cluster has a replicated session, to lead it."""
    if runtime.peers is None:
        return
    broker, is_needed = runtime.broker, False

    def watch(queue: Queue) -> None:
        nonlocal is_needed
        if not is_needed and queue.is_replicated and queue.name.startswith("mqtt-subscription-"):
            is_needed = True
            broker.scheduler.call_soon(partial(runtime.guard, partial(start, settings, runtime)))

    broker.registry.placement.watchers.append(watch)
    for vhost in broker.vhosts.values():
        for queue in vhost.queues.values():
            watch(queue)
