"""Runtime parameters: named JSON values, global or of a component in a virtual host."""

from __future__ import annotations

from collections.abc import Container
from typing import TYPE_CHECKING, Protocol

import msgspec

from leveret.broker.access.users import ADMINISTRATOR, User
from leveret.broker.errors import precondition_failed, require_name
from leveret.broker.records import ParameterRecord
from leveret.runtime.future import Future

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


class ParameterComponent(Protocol):
    """What gives meaning to the parameters of one name, such as "shovel"."""

    def check(self, record: ParameterRecord, setter: User, vhosts: Container[str]) -> None:
        """May refuse it. `vhosts` are those that will exist when it is stored."""

    def on_changed(self, vhost: str, name: str) -> None:
        """It has been set or deleted. This may be called inside a turn, and must not raise."""


class Parameters:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self.by_key: dict[tuple[str, str, str], ParameterRecord] = {}  # vhost, component, name
        self._keys_by_vhost: dict[str, dict[tuple[str, str, str], None]] = {}
        self.default_cluster_name = broker.options.node_name
        self.components: dict[str, ParameterComponent] = {}

    def validate(
        self, record: ParameterRecord, setter: User, vhosts: Container[str]
    ) -> ParameterRecord:
        """Has its component check it, and notes in it whose it is. Changes nothing."""
        set_by = "" if setter.has_tag(ADMINISTRATOR) else setter.name
        record = msgspec.structs.replace(record, set_by=set_by)
        if record.component in self.components:
            self.components[record.component].check(record, setter, vhosts)
        return record

    def restore(self, record: ParameterRecord) -> None:
        key = record.vhost, record.component, record.name
        self.by_key[key] = record
        self._keys_by_vhost.setdefault(record.vhost, {})[key] = None

    def put(self, record: ParameterRecord) -> Future:
        """The record's id is ignored."""
        require_valid_parameter(record)
        registry = self._broker.registry
        return self.apply(record) if registry is None else registry.put(record)

    def delete(self, key: tuple[str, str, str]) -> Future:
        registry = self._broker.registry
        return self.remove(key) if registry is None else registry.delete(self.by_key[key])

    def apply(self, record: ParameterRecord) -> Future:
        """On this node, as is the next."""
        current = self.by_key.get((record.vhost, record.component, record.name))
        record_id = self._broker.store.new_id() if current is None else current.id
        record = msgspec.structs.replace(record, id=record_id)
        self.restore(record)
        committed = self._broker.record_store.add(record)
        self._notify_component(record)
        return committed

    def remove(self, key: tuple[str, str, str]) -> Future:
        record = self.by_key.pop(key)
        del self._keys_by_vhost[record.vhost][key]
        committed = self._broker.record_store.remove(record.id)
        self._notify_component(record)
        return committed

    def remove_vhost(self, vhost: str) -> None:
        for key in list(self._keys_by_vhost.get(vhost, ())):
            self.remove(key)
        self._keys_by_vhost.pop(vhost, None)

    def cluster_name(self) -> str:
        record = self.by_key.get(("", "", CLUSTER_NAME))
        if record is None:
            return self.default_cluster_name
        return msgspec.json.decode(record.value_json, type=str)

    def _notify_component(self, record: ParameterRecord) -> None:
        if record.component in self.components:
            self.components[record.component].on_changed(record.vhost, record.name)
