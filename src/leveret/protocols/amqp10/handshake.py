"""The opening of a connection: the SASL layer, and then the exchange of `open` frames."""

import platform
from typing import Final

from leveret import RABBITMQ_LEVEL, __version__
from leveret.broker.access.logins import Login
from leveret.broker.access.users import User
from leveret.broker.broker import Broker
from leveret.broker.endpoint import Endpoint
from leveret.broker.session.client import Client
from leveret.message.table import encode_table
from leveret.protocols.amqp10 import errors
from leveret.protocols.amqp10.errors import AmqpError
from leveret.protocols.amqp10.frames import (
    AMQP_HEADER,
    FRAME_BYTES_MAX,
    FRAME_BYTES_MIN,
    SASL_HEADER,
)
from leveret.protocols.amqp10.nodes.addresses import TOPIC_PREFIX
from leveret.protocols.amqp10.performatives import (
    SASL_AUTH,
    SASL_OK,
    Open,
    SaslChallenge,
    SaslInit,
    SaslMechanisms,
    SaslOutcome,
    SaslResponse,
    frame,
)
from leveret.protocols.common.connection import DisconnectError
from leveret.protocols.common.output_buffer import OutputBuffer
from leveret.protocols.common.sasl import plain_credentials

PROTOCOL: Final = "AMQP 1-0"

_IDLE_TIME_OUT_MS_MIN: Final = 100
_CAPABILITIES: Final = ("LINK_PAIR_V1_0", "ANONYMOUS-RELAY", "DELAYED_DELIVERY", "SHARED-SUBS")


class Handshake:
    """Takes a client through the login and the choice of a virtual host."""

    def __init__(self, broker: Broker, endpoint: Endpoint, output: OutputBuffer) -> None:
        self._broker = broker
        self._endpoint = endpoint
        self._output = output
        self.expected_header: bytes | None = SASL_HEADER  # None while frames are expected.
        self.is_past_sasl = False  # Both ends have sent the header of AMQP itself.
        self._user: User | None = None
        self._has_challenged = False
        self._mechanisms = ["PLAIN"]
        if broker.options.anonymous_login:
            self._mechanisms.append("ANONYMOUS")
        if endpoint.certificate_name is not None:
            self._mechanisms.insert(0, "EXTERNAL")
        endpoint.protocol = PROTOCOL

    def on_header(self, header: bytes) -> None:
        """Answer a protocol header with the one that is expected, and hang up if they differ."""
        expected, self.expected_header = self.expected_header, None
        assert expected is not None
        self._output.send(expected)
        if header != expected:
            raise DisconnectError(
                "it skipped SASL, which AMQP 1.0 needs here"
                if header == AMQP_HEADER
                else "it does not speak AMQP 1.0"
            )
        if header == SASL_HEADER:
            self._output.send(frame(0, SaslMechanisms(tuple(self._mechanisms))))
        else:
            self.is_past_sasl = True

    def on_sasl(self, body: object) -> Login | None:
        """Handle a SASL frame. Return the login to wait for, once the credentials have come."""
        endpoint, logins = self._endpoint, self._broker.logins
        if self._has_challenged and isinstance(body, SaslResponse):
            return self._log_in_plain(body.response)
        if self._has_challenged or not isinstance(body, SaslInit):
            raise DisconnectError(f"its {type(body).__name__} is out of turn")
        endpoint.mechanism = body.mechanism[:64]
        if body.mechanism == "ANONYMOUS":
            return logins.anonymous(b"", endpoint)
        if body.mechanism not in self._mechanisms:
            raise self._refuse(f"it asked for the mechanism {endpoint.mechanism!r}")
        if body.mechanism == "EXTERNAL":
            return logins.with_certificate(endpoint)
        if body.initial_response:
            return self._log_in_plain(body.initial_response)
        self._has_challenged = True
        self._output.send(frame(0, SaslChallenge(b"")))
        return None

    def finish_login(self, login: Login) -> None:
        if login.user is None:
            raise self._refuse("its login was refused")
        self._user, self.expected_header = login.user, AMQP_HEADER
        self._output.send(frame(0, SaslOutcome(SASL_OK)))

    def on_open(self, request: Open) -> Client:
        """Return the client, if its `open` is valid and names a virtual host that it may use."""
        if request.max_frame_size < FRAME_BYTES_MIN:
            detail = f"max-frame-size is {request.max_frame_size}, below {FRAME_BYTES_MIN}"
            raise AmqpError(errors.INVALID_FIELD, detail)
        if 0 < (request.idle_time_out or 0) < _IDLE_TIME_OUT_MS_MIN:
            detail = f"idle-time-out is {request.idle_time_out} ms, below {_IDLE_TIME_OUT_MS_MIN}"
            raise AmqpError(errors.NOT_ALLOWED, detail)
        endpoint, broker = self._endpoint, self._broker
        endpoint.client_properties = _as_table(request.properties or {})
        endpoint.container_id = request.container_id[:255]
        endpoint.frame_bytes_max = min(request.max_frame_size, FRAME_BYTES_MAX)
        endpoint.channels_max = min(request.channel_max + 1, broker.limits.connection_channels_max)
        endpoint.heartbeat_seconds = broker.options.heartbeat_seconds
        hostname = request.hostname or ""
        is_named = hostname.startswith("vhost:")
        name = hostname.removeprefix("vhost:") if is_named else broker.options.default_vhost
        vhost = broker.vhosts.get(name)
        if vhost is None:
            raise AmqpError(errors.NOT_FOUND, f"vhost {name} not found")
        assert self._user is not None
        if not self._user.can_access_vhost(name):
            detail = f"access to vhost '{name}' refused for user '{self._user.name}'"
            raise AmqpError(errors.UNAUTHORIZED_ACCESS, detail)
        return Client(vhost, self._user)

    def reply(self) -> Open:
        """Return the broker's `open`, for a client that it has accepted."""
        broker, endpoint = self._broker, self._endpoint
        # RabbitMQ's own clients refuse any other product, and choose features by the version.
        properties: dict[str, object] = {
            "product": "RabbitMQ",
            "version": RABBITMQ_LEVEL,
            "implementation": "Leveret",
            "implementation_version": __version__,
            "topic-prefix": TOPIC_PREFIX,
        }
        if endpoint.frame_bytes_max >= 4 * FRAME_BYTES_MIN:
            properties |= {
                "node": broker.node_name,
                "cluster_name": broker.parameters.cluster_name()[:255],
                "platform": f"Leveret {__version__} on Python {platform.python_version()}",
                "copyright": "Copyright the Leveret authors",
                "information": "Leveret is licensed under the Apache License, Version 2.0",
            }
        return Open(
            broker.node_name,
            max_frame_size=FRAME_BYTES_MAX,
            channel_max=endpoint.channels_max - 1,
            # The specification advises announcing half of the time that one will wait.
            idle_time_out=500 * endpoint.heartbeat_seconds or None,
            offered_capabilities=_CAPABILITIES,
            properties=properties,
        )

    def refusal(self) -> Open:
        """Return the `open` that must precede the `close` for a client that is refused."""
        properties: dict[str, object] = {"amqp:connection-establishment-failed": True}
        return Open(self._broker.node_name, properties=properties)

    def _log_in_plain(self, response: bytes) -> Login:
        credentials = plain_credentials(response)
        if credentials is None:
            raise self._refuse("its PLAIN response is malformed")
        return self._broker.logins.with_password(*credentials, self._endpoint)

    def _refuse(self, reason: str) -> DisconnectError:
        self._output.send(frame(0, SaslOutcome(SASL_AUTH)))
        return DisconnectError(reason)


def _as_table(properties: dict[str, object]) -> bytes:
    """Return the properties that are text, numbers or booleans, as a field table."""
    table: dict[str, object] = {}
    for name, value in properties.items():
        if len(name.encode()) > 255:
            continue
        if isinstance(value, bool):
            table[name] = value
        elif isinstance(value, str):
            table[name] = str(value)
        elif isinstance(value, int) and value < 1 << 63:
            table[name] = int(value)
    return encode_table(table)
