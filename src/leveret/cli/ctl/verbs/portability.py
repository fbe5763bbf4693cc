"""Finds the settings in exported definitions that Leveret accepts and RabbitMQ may refuse."""

from collections.abc import Callable, Iterator
from typing import Any

from leveret.cli.ctl.verb import Item

_NOT_FOR_TYPE = {
    "classic": (
        "x-delivery-limit", "x-dead-letter-strategy", "x-quorum-initial-group-size",
        "x-queue-leader-locator", "x-max-in-memory-length", "x-max-in-memory-bytes",
        "x-queue-master-locator", "x-consumer-timeout", "x-consumer-disconnected-timeout",
        "x-delayed-retry-type", "x-delayed-retry-min", "x-delayed-retry-max",
    ),
    "quorum": ("x-max-priority", "x-queue-mode", "x-queue-version", "x-queue-master-locator"),
}  # fmt: skip
# RabbitMQ 4.3 or an earlier release refuses each of these policy keys, unless a plugin adds it.
_REFUSED_KEYS = (
    "ha-mode", "ha-params", "ha-sync-mode", "ha-sync-batch-size", "ha-promote-on-failure",
    "ha-promote-on-shutdown", "queue-master-locator",
    "park", "delayed-retry-type", "delayed-retry-min", "delayed-retry-max",
    "delayed-retry-multiplier", "message-deduplication", "deduplication-property", "cache-ttl",
    "message-groups", "fair-by",
)  # fmt: skip


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


# RabbitMQ's checks of values, by policy key. The matching queue argument has "x-" in front.
_IS_VALID: dict[str, Callable[[Any], bool]] = {
    "queue-mode": lambda value: value in ("default", "lazy"),
    "queue-version": lambda value: _is_count(value) and value in (1, 2),
    "queue-leader-locator": lambda value: (
        value in ("client-local", "balanced", "random", "least-leaders")
    ),
    "max-in-memory-length": _is_count,
    "max-in-memory-bytes": _is_count,
    "quorum-initial-group-size": lambda value: _is_count(value) and value > 0,
    "delivery-limit": _is_count,
}


def incompatibilities(definitions: Item) -> Iterator[str]:
    """Yield a phrase for each queue, exchange or policy that RabbitMQ may refuse."""
    for queue in definitions.get("queues", []):
        arguments = queue.get("arguments") or {}
        kind = queue.get("type") or arguments.get("x-queue-type", "classic")
        refused = [name for name, value in arguments.items() if _is_refused(kind, name, value)]
        yield from _phrase(f"{kind} queue", queue, refused)
    for exchange in definitions.get("exchanges", []):
        if exchange["type"] == "x-delayed-message":
            yield from _phrase("exchange", exchange, ["its type, x-delayed-message"])
    for policy in definitions.get("policies", []):
        yield from _phrase("policy", policy, _refused_keys(policy["definition"]))
    for parameter in definitions.get("parameters", []):
        if parameter["component"] == "operator_policy":
            refused = _refused_keys(parameter["value"]["definition"])
            yield from _phrase("operator policy", parameter, refused)


def _is_refused(queue_type: str, name: str, value: object) -> bool:
    return (
        name in _NOT_FOR_TYPE.get(queue_type, ())
        or (queue_type, name, value) == ("quorum", "x-overflow", "reject-publish-dlx")
        or (name, value) == ("x-queue-version", 1)
        or (name.startswith("x-") and _has_bad_value(name[2:], value))
    )


def _refused_keys(definition: Item) -> list[str]:
    return [
        key
        for key, value in definition.items()
        if key in _REFUSED_KEYS or _has_bad_value(key, value)
    ]


def _has_bad_value(key: str, value: object) -> bool:
    return key in _IS_VALID and not _IS_VALID[key](value)


def _phrase(kind: str, entry: Item, refused: list[str]) -> Iterator[str]:
    if refused:
        yield f'{kind} "{entry["name"]}" in vhost "{entry["vhost"]}", for {", ".join(refused)}'
