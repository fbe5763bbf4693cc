"""How long a requeued message waits before it is tried again."""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.arguments import Arguments
from leveret.broker.queue.due_times import DELAY_MS_MAX

_TYPE: Final = "x-delayed-retry-type"
_MIN: Final = "x-delayed-retry-min"
_MAX: Final = "x-delayed-retry-max"
_MULTIPLIER: Final = "x-delayed-retry-multiplier"
BACKOFF_ARGUMENTS: Final = (_TYPE, _MIN, _MAX, _MULTIPLIER)


@final
class Backoff:
    """The retry delays that a queue's `x-delayed-retry-*` arguments ask for."""

    def __init__(self, kind: str, min_ms: int, max_ms: int, multiplier: float | None) -> None:
        self._kind = kind
        self._min_ms = min_ms
        self._max_ms = max_ms
        self._multiplier = multiplier

    def applies(self, *, failed: bool) -> bool:
        """Return whether a requeue is delayed.

        As in RabbitMQ 4.3, a reject or a lost consumer is a failure, and a nack is a return.
        """
        return self._kind == "all" or failed == (self._kind == "failed")

    def description(self) -> str:
        """Return the text of the API's field `delayed_retry`, in RabbitMQ's form."""
        return f"{self._kind} (min: {self._min_ms}ms, max: {self._max_ms}ms)"

    def wait_ms(self, attempts: int) -> i64:
        attempts = max(attempts, 1)
        if self._multiplier is None:
            return min(self._min_ms * attempts, self._max_ms)
        try:
            return min(round(self._min_ms * self._multiplier ** float(attempts - 1)), self._max_ms)
        except OverflowError:
            return self._max_ms


def read_backoff(arguments: Arguments) -> Backoff | None:
    kinds = ("all", "failed", "returned", "disabled")
    kind = arguments.choice(_TYPE, kinds, "'{}' is none of " + ", ".join(kinds))
    min_ms, max_ms = arguments.duration_ms(_MIN), arguments.duration_ms(_MAX)
    multiplier = arguments.number(_MULTIPLIER)
    if multiplier is not None and multiplier < 1:
        raise arguments.invalid(_MULTIPLIER, "it must be at least 1").because("too_small", min=1)
    if not min_ms or kind == "disabled":
        return None
    return Backoff(kind, min_ms, DELAY_MS_MAX if max_ms is None else max_ms, multiplier)


def require_ordered_bounds(arguments: Arguments) -> None:
    """Refuse a maximum delay below the minimum.

    Check only values that were written together: a policy's maximum may cap an argument's minimum.
    """
    min_ms, max_ms = arguments.duration_ms(_MIN), arguments.duration_ms(_MAX)
    if min_ms is not None and max_ms is not None and max_ms < min_ms:
        refusal = arguments.invalid(_MAX, f"{max_ms} is less than the minimum, {min_ms}")
        raise refusal.because("too_small", min=min_ms)
