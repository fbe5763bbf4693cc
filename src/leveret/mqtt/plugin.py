"""Adds MQTT to a broker. Its code is imported only if one of its ports is set."""

from functools import partial
from typing import Annotated

from msgspec import Meta, Struct

from leveret.plugin import Registry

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
    from leveret.mqtt.connection import MqttConnection
    from leveret.mqtt.realm import Realms

    realms = Realms(
        settings.retained_bytes_max, settings.session_bytes_max, settings.session_expiry_seconds_max
    )
    registry.on_start(lambda runtime: realms.start(runtime.broker))
    registry.add_protocol(
        "mqtt", partial(MqttConnection, realms), websocket_subprotocols=("mqtt", "mqttv3.1")
    )
