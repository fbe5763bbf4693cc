"""Limits on the memory that MQTT keeps for clients that may be gone."""

from typing import final

from mypy_extensions import i64

from leveret.broker.limits import Budget
from leveret.protocols.mqtt.codec.codes import QUOTA_EXCEEDED, MqttError


@final
class Quota:
    """One virtual host's use of a budget of bytes that all virtual hosts share."""

    def __init__(self, budget: Budget, subject: str, setting: str) -> None:
        self.budget = budget
        self._subject = subject
        self._setting = setting
        self._used: i64 = 0

    def require(self, size: i64) -> None:
        if size > 0 and not self.budget.has_room(size):
            raise MqttError(
                QUOTA_EXCEEDED,
                f"{self._subject} may take {self.budget.limit} bytes ({self._setting})",
            )

    def add(self, size: i64) -> None:
        self._used += size
        self.budget.used += size

    def release_all(self) -> None:
        self.add(-self._used)
