"""Adds MQTT to a broker. Its code is imported only if one of its ports is set."""

from collections.abc import Callable
from typing import Annotated

from msgspec import Meta, Struct

from leveret.broker.broker import Broker
from leveret.plugin import Connection, Link, Registry, Runtime

_Bytes = Annotated[int, Meta(ge=0, le=1 << 40)]


class Settings(Struct, forbid_unknown_fields=True):
    retained_bytes_max: _Bytes = 256 << 20
    session_bytes_max: _Bytes = 256 << 20
    # The greatest value stands for "for ever", as it does in MQTT 5.
    session_expiry_seconds_max: Annotated[int, Meta(ge=1, le=0xFFFFFFFF)] = 0xFFFFFFFF


def setup(registry: Registry) -> None:
    settings = registry.settings(Settings)
    if not registry.ports:
        return
    from leveret.protocols.mqtt.connection import MqttConnection
    from leveret.protocols.mqtt.realm import Realms

    realms = Realms(
        settings.retained_bytes_max, settings.session_bytes_max, settings.session_expiry_seconds_max
    )
    connect_in_cluster: Callable[[Link], Connection] | None = None

    def start(runtime: Runtime) -> None:
        nonlocal connect_in_cluster
        if runtime.peers is not None:
            from leveret.protocols.mqtt.cluster.node import MqttNode

            realms.neighbours = node = MqttNode(runtime, runtime.peers, realms)
            connect_in_cluster = node.connect
        realms.start(runtime.broker)

    def connect(broker: Broker, link: Link) -> Connection:
        if connect_in_cluster is None:
            return MqttConnection(realms, broker, link)
        return connect_in_cluster(link)

    registry.on_start(start)
    registry.add_protocol("mqtt", connect, websocket_subprotocols=("mqtt", "mqttv3.1"))
