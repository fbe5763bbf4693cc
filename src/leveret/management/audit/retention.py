"""The bounds of the audit log. The settings import this, so it imports nothing heavy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Retention:
    """How much of the audit log a node keeps. If either is 0, events are only logged."""

    bytes_max: int = 64 << 20
    days: int = 90
