"""Stamps a published message with its time and node, as RabbitMQ's message interceptors do."""

from typing import Final, final

from leveret.message.message import Message
from leveret.message.properties import HEADERS, TIMESTAMP, join_properties, split_properties
from leveret.message.table import encode_value, join_table, split_table
from leveret.runtime.scheduler import Scheduler

# The modes of each stamp.
OFF: Final = "off"
OVERWRITE: Final = "overwrite"  # In any other mode, a publisher's own value stays.

_TIME_HEADER: Final = "timestamp_in_ms"
_NODE_HEADER: Final = "x-routed-by"


class Interceptor:
    """Changes each message that a session publishes, before it is routed."""

    def stamp(self, message: Message) -> None:
        raise NotImplementedError


@final
class Stamper(Interceptor):
    """Sets the properties that the settings `timestamp_header` and `routing_node_header` name."""

    def __init__(
        self, scheduler: Scheduler, node_name: str, *, time_mode: str, node_mode: str
    ) -> None:
        self._scheduler = scheduler
        self._encoded_node = encode_value(node_name)
        self._time_mode, self._node_mode = time_mode, node_mode

    def stamp(self, message: Message) -> None:
        """Rewrite the properties of a message that is in no queue yet. It needs no new scan."""
        values = split_properties(message.properties)
        headers = split_table(values.get(HEADERS, b""))
        now_ms = int(self._scheduler.wall_ms())
        if _should_set(self._time_mode, TIMESTAMP in values):
            values[TIMESTAMP] = (now_ms // 1000).to_bytes(8, "big")
        if _should_set(self._time_mode, _TIME_HEADER in headers):
            headers[_TIME_HEADER] = encode_value(now_ms)
        if _should_set(self._node_mode, _NODE_HEADER in headers):
            headers[_NODE_HEADER] = self._encoded_node
        values[HEADERS] = join_table(headers)
        message.properties = join_properties(values)


def _should_set(mode: str, is_present: bool) -> bool:
    return mode == OVERWRITE or (mode != OFF and not is_present)
