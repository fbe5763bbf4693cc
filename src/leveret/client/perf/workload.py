"""Describes what a run is to do, and rejects combinations of options that make no sense."""

import time
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields
from typing import Literal

DELAYED_EXCHANGE = "x-delayed-message"
PROTOCOLS = ("amqp091", "amqp10", "stream")
EXCHANGE_TYPES = ("default", "direct", "fanout", "topic", "headers", DELAYED_EXCHANGE)

_IN_FLIGHT = 10_000
_IN_FLIGHT_BYTES = 20_000_000
_PREBUILT_BYTES_MAX = 1 << 30
_PAIRS_MAX = 2_000_000
_CHURN_OPTIONS = ("churn", "producers", "duration", "warmup", "count", "quorum", "queue_arguments")
_AMQP091_ONLY_OPTIONS = ("channels", "mandatory", "tx", "get", "churn")
_STREAM_ONLY_OPTIONS = ("batch", "behind")
_STREAM_OPTIONS = (
    "protocol", "producers", "consumers", "queues", "size", "duration", "warmup", "count", "rate",
    "in_flight", "backlog", "replay", "persistent", "confirm", "queue_arguments",
    *_STREAM_ONLY_OPTIONS,
)  # fmt: skip


class WorkloadError(ValueError):
    """The options of a run do not go together."""


@dataclass(frozen=True)
class Workload:
    """The options of a run. Each field is the option of the same name, and a limit of 0 is none."""

    protocol: str = "amqp091"
    producers: int = 1
    consumers: int = 1
    channels: int = 1
    queues: int = 1
    size: int = 256
    duration: float = 10
    warmup: float = 0
    count: int = 0
    rate: float = 0
    in_flight: int = 0  # 0 derives the limit from the message size.
    backlog: bool = False
    replay: bool = False  # It goes with `backlog`.
    batch: int = 100
    behind: int = 0
    persistent: bool = False
    mandatory: bool = False
    confirm: int = 0
    tx: int = 0
    ack: Literal["auto", "shuffled"] | int = "auto"
    prefetch: int = 1000
    get: bool = False
    exchange_type: str = "default"
    keys: int = 1
    idle_queues: int = 0
    idle_bindings: int = 0
    quorum: bool = False
    priority: int = 0
    ttl: int | None = None
    changing_headers: bool = False
    headers: dict[str, object] = field(default_factory=dict)
    queue_arguments: dict[str, object] = field(default_factory=dict)
    churn: Literal["connections", "queues", "durable-queues"] | None = None

    def __post_init__(self) -> None:
        publishers, subscribers = self.producers * self.channels, self.consumers * self.channels
        direct_bindings = self.keys * self.queues if self.routes_by_whole_key else 0
        has_key_header = any("{key}" in str(value) for value in self.headers.values())
        problems = {
            "give --confirm or --tx, but not both": self.confirm and self.tx,
            "--ack cannot be more than --prefetch, or deliveries would stop": (
                isinstance(self.ack, int) and 0 < self.prefetch < self.ack
            ),
            "--backlog needs --count and a consumer, and so does --replay": (
                self.backlog and not (self.count and self.consumers)
            ),
            "each stream needs a producer, and as many --consumers as the others": (
                self.protocol == "stream"
                and (self.producers < self.queues or self.consumers % self.queues)
            ),
            "--warmup does not go with --count, which is measured whole": (
                self.warmup and self.count
            ),
            "--keys needs an --exchange-type, or {key} in a --header": (
                self.keys > 1 and self.exchange_type == "default" and not has_key_header
            ),
            "--idle-bindings needs an --exchange-type that looks at keys or headers": (
                self.idle_bindings and not self.is_selective
            ),
            "a headers exchange routes by the header queue, so --header cannot set it": (
                self.exchange_type == "headers" and "queue" in self.headers
            ),
            f"--size times --channels can be at most {_PREBUILT_BYTES_MAX:,}": (
                self.size * self.channels > _PREBUILT_BYTES_MAX
            ),
            f"--keys times --queues can be at most {_PAIRS_MAX:,}, as each is a binding": (
                direct_bindings > _PAIRS_MAX
            ),
            f"at most {_PAIRS_MAX:,} pairs of a producer and a consumer can share queues": (
                publishers * max(subscribers, self.queues) * self.fan_out // self.queues
                > _PAIRS_MAX
            ),
        }
        for problem, applies in problems.items():
            if applies:
                raise WorkloadError(problem)
        for option in fields(self):
            if getattr(self, option.name) != ({} if option.default is MISSING else option.default):
                self._require_applicable(option.name)

    def _require_applicable(self, name: str) -> None:
        option = f"--{name.replace('_', '-')}"
        if self.protocol == "stream" and name not in _STREAM_OPTIONS:
            raise WorkloadError(f"{option} does not go with the stream protocol")
        if self.protocol == "amqp10" and name in _AMQP091_ONLY_OPTIONS:
            raise WorkloadError(f"{option} does not go with AMQP 1.0")
        if self.protocol != "stream" and name in _STREAM_ONLY_OPTIONS:
            raise WorkloadError(f"{option} needs a URL that starts with rabbitmq-stream://")
        if self.churn and name not in _CHURN_OPTIONS:
            raise WorkloadError(f"{option} does not go with --churn")

    @property
    def fan_out(self) -> int:
        """The number of queues that each message reaches, or of consumers of each stream."""
        if self.protocol == "stream":
            return max(self.consumers // self.queues, 1)
        return self.queues if self.exchange_type == "fanout" else 1

    @property
    def is_selective(self) -> bool:
        """Whether the exchange has bindings that match only some messages."""
        return self.exchange_type not in ("default", "fanout")

    @property
    def routes_by_whole_key(self) -> bool:
        return self.exchange_type in ("direct", DELAYED_EXCHANGE)

    @property
    def in_flight_max(self) -> int:
        by_size = min(_IN_FLIGHT, _IN_FLIGHT_BYTES // self.size)
        if self.protocol == "stream":
            by_size *= self.fan_out
        return self.in_flight or max(by_size, self.producers * self.channels)

    @property
    def promises_order(self) -> bool:
        """Whether order can be checked. A queue argument or an `x-` header may change it."""
        return self.protocol == "stream" or not (
            self.priority
            or self.queue_arguments
            or any(name.startswith("x-") for name in self.headers)
        )

    def delay_s(self) -> float:
        """Return how long the headers ask the broker to delay each message."""
        starts_ms = {"x-delay": 0, "x-deliver-after": 0, "x-deliver-at": 1000 * time.time()}
        waits_ms = [0.0]
        for name, start_ms in starts_ms.items():
            with suppress(KeyError, ValueError):
                waits_ms.append(float(str(self.headers[name])) - start_ms)
        return max(waits_ms) / 1000

    def queues_of(self, index: int, sharers: int) -> range:
        """Return the queues of channel `index`, when they are dealt out to `sharers` channels."""
        return range(index % self.queues, self.queues, sharers)
