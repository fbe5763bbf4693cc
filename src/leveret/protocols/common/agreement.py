"""Waiting for a change of definitions, which only on a single node holds at once."""

from leveret.broker.broker import Broker
from leveret.runtime.future import Future


def in_effect(broker: Broker, change: Future | None) -> Future:
    return Future(True) if broker.registry is None or change is None else change
