"""Takes readings from small devices, and shows each of the five things that a plugin can add.

    pip install ./examples/sensors_plugin

    plugins = ["defaults", "sensors"]

    [plugin.sensors]
    port = 7070
    tokens = { boiler = "a-secret" }

A device sends the line `boiler a-secret`, and then lines such as `temperature 71.5`. Each reading
is answered with `OK` once it is on disk. An AMQP application gets the high ones by binding a queue
to the exchange `sensors` with an argument such as `{"at-least": 90}`.
"""

import hmac
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from leveret.plugin import (
    Account,
    Binding,
    Credentials,
    ExchangeType,
    Message,
    Peer,
    Permissions,
    Registry,
    Request,
    Runtime,
    not_found,
    precondition_failed,
)

EXCHANGE = "sensors"
QUEUE = "sensors.latest"
SENSORS_MAX = 10_000


@dataclass
class Settings:
    tokens: dict[str, str] = field(default_factory=dict)  # By device.


@dataclass
class Reading:
    sensor: str
    value: float


class Threshold(ExchangeType):
    """Routes a message to the bindings whose `at-least` the number in its body reaches."""

    def bind(self, binding: Binding) -> None:
        if not isinstance(binding.arguments.get("at-least", 0), int | float):
            raise precondition_failed("at-least must be a number")
        super().bind(binding)

    def route(self, message: Message) -> Iterable[Binding]:
        value = number_in(message.body or b"")
        return [b for b in self.bindings if value >= b.arguments.get("at-least", -math.inf)]


class Sensors:
    def __init__(self, settings: Settings) -> None:
        self._tokens = settings.tokens
        self._latest: dict[str, float] = {}

    async def authenticate(self, credentials: Credentials) -> Account | None:
        """A device may publish readings, and nothing else."""
        token = self._tokens.get(credentials.name)
        if token and hmac.compare_digest(token.encode(), credentials.password.encode()):
            return Account({"/": Permissions(write=f"^{EXCHANGE}$")})
        return None

    async def serve(self, peer: Peer) -> None:
        device, token = await read_pair(peer)
        channel = await peer.log_in(device, token)
        await peer.send(b"OK\n")
        while True:
            quantity, value = await read_pair(peer)
            await channel.publish(EXCHANGE, f"{device}.{quantity}", value.encode())
            await peer.send(b"OK\n")

    async def follow(self, runtime: Runtime) -> None:
        """Remembers the latest reading of each sensor."""
        async with runtime.channel("/") as channel:
            await channel.declare_exchange(EXCHANGE, "x-threshold")
            await channel.declare_queue(QUEUE)
            await channel.bind_queue(QUEUE, EXCHANGE)
            async for delivery in channel.consume(QUEUE):
                sensor = delivery.message.routing_key
                if sensor in self._latest or len(self._latest) < SENSORS_MAX:
                    self._latest[sensor] = number_in(delivery.body)
                delivery.ack()

    async def get_reading(self, request: Request) -> Reading:
        """The latest reading of a sensor."""
        sensor = request.path["sensor"]
        if sensor not in self._latest:
            raise not_found(f"no reading from '{sensor}'")
        return Reading(sensor, self._latest[sensor])


def number_in(body: bytes) -> float:
    try:
        return float(body)
    except ValueError:
        raise precondition_failed("a reading must be a number") from None


async def read_pair(peer: Peer) -> tuple[str, str]:
    first, _, second = (await peer.read_line()).decode(errors="replace").strip().partition(" ")
    return first, second


def setup(registry: Registry) -> None:
    sensors = Sensors(registry.settings(Settings))
    registry.add_exchange_type("x-threshold", Threshold, "Routes by the number in the body")
    registry.add_authenticator(sensors.authenticate)
    registry.add_stream_protocol("sensors", sensors.serve)
    registry.add_service(sensors.follow)
    registry.add_route("GET /api/sensors/{sensor}", sensors.get_reading, "monitoring")
