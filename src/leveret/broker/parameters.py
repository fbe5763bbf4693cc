"""Runtime parameters: named JSON values, global or of a component in a virtual host."""

from __future__ import annotations

from typing import TYPE_CHECKING

import msgspec

from leveret.broker.errors import precondition_failed, require_name
from leveret.broker.records import ParameterRecord
from leveret.runtime.pending import Pending

if TYPE_CHECKING:
    from leveret.broker.broker import Broker

CLUSTER_NAME = "cluster_name"
VALUE_BYTES_MAX = 64 << 10


def require_valid_parameter(record: ParameterRecord) -> None:
    require_name("parameter", record.name)
    if len(record.value_json) > VALUE_BYTES_MAX:
        raise precondition_failed(f"a parameter's value may have {VALUE_BYTES_MAX} bytes")
    if not record.vhost and record.name == CLUSTER_NAME:
        name = msgspec.json.decode(record.value_json)
        require_name("cluster", name if isinstance(name, str) else "")


class Parameters:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self.by_key: dict[tuple[str, str, str], ParameterRecord] = {}  # vhost, component, name

    def restore(self, record: ParameterRecord) -> None:
        self.by_key[record.vhost, record.component, record.name] = record

    def put(self, record: ParameterRecord) -> Pending:
        """The record's id is ignored."""
        require_valid_parameter(record)
        current = self.by_key.get((record.vhost, record.component, record.name))
        record_id = self._broker.store.new_id() if current is None else current.id
        record = msgspec.structs.replace(record, id=record_id)
        self.restore(record)
        return self._broker.definitions.add(record)

    def delete(self, key: tuple[str, str, str]) -> Pending:
        return self._broker.definitions.remove(self.by_key.pop(key).id)

    def cluster_name(self) -> str:
        record = self.by_key.get(("", "", CLUSTER_NAME))
        if record is None:
            return self._broker.options.node_name
        return msgspec.json.decode(record.value_json, type=str)
