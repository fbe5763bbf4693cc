"""The error that ends a command, and the exit statuses."""

from collections.abc import Mapping
from enum import IntEnum


class ExitStatus(IntEnum):
    """The exit statuses of `leveretctl`. They are rabbitmqctl's, which took them from sysexits."""

    OK = 0
    USAGE = 64
    BAD_DATA = 65
    NO_USER = 67
    UNAVAILABLE = 69
    EXISTS = SOFTWARE = 70
    TIMED_OUT = 75
    BAD_CONFIG = 78


class CommandError(Exception):
    """An error of one line for the operator.

    `leveretctl` exits with `status`, and `leveret` with 1. With `--formatter json`, `leveretctl`
    prints an error that has `data` as a JSON object with those fields.
    """

    def __init__(
        self,
        message: str,
        status: ExitStatus = ExitStatus.UNAVAILABLE,
        *,
        data: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.data = data
