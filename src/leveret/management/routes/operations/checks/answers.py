"""The bodies that health checks answer with. Each check fills only the fields that are its own."""

from typing import Any

from msgspec import UNSET, Struct, UnsetType

from leveret.management.errors import ApiError
from leveret.management.health.conditions import Condition, QueueName
from leveret.management.json_codec import Table


class Healthy(Struct):
    status: str = "ok"
    reason: str | UnsetType = UNSET
    port: int | UnsetType = UNSET
    protocol: str | UnsetType = UNSET
    protocols: list[str] | UnsetType = UNSET
    unreplicated_queues: list[QueueName] | UnsetType = UNSET
    unreplicated_queue_count: int | UnsetType = UNSET


class Unhealthy(Struct, rename={"virtual_hosts": "virtual-hosts"}):
    reason: str
    status: str = "failed"
    conditions: list[Condition] | UnsetType = UNSET
    alarms: list[Table] | UnsetType = UNSET
    virtual_hosts: list[str] | UnsetType = UNSET
    queues: list[QueueName] | UnsetType = UNSET
    unreplicated_queues: list[QueueName] | UnsetType = UNSET
    unreplicated_queue_count: int | UnsetType = UNSET
    missing: int | list[str] | UnsetType = UNSET
    ports: list[int] | UnsetType = UNSET
    protocols: list[str] | UnsetType = UNSET
    expired: list[Table] | UnsetType = UNSET
    online: int | UnsetType = UNSET
    target: int | UnsetType = UNSET


def failed(reason: str, **fields: Any) -> ApiError:
    return ApiError(503, Unhealthy(reason, **fields))
