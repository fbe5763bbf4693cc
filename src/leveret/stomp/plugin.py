"""Adds STOMP to a broker. Its code is imported only if one of its ports is set."""

from leveret.plugin import Registry


def setup(registry: Registry) -> None:
    if registry.ports:
        raise NotImplementedError("STOMP is not served yet")
