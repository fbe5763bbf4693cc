"""Adds STOMP to a broker. Its code is imported only if one of its ports is set."""

from leveret.plugin import Registry


def setup(registry: Registry) -> None:
    if registry.ports:
        from leveret.protocols.stomp.codec.server_frames import frame_end
        from leveret.protocols.stomp.connection import StompConnection

        registry.add_protocol(
            "stomp",
            StompConnection,
            websocket_subprotocols=("v12.stomp", "v11.stomp", "v10.stomp"),
            websocket_message_end=frame_end,
        )
