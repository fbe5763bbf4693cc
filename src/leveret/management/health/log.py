"""Logs the start and the end of each condition, once each, even if the condition comes and goes."""

import logging
from dataclasses import dataclass

from leveret.management.health.conditions import Condition

# A condition has ended once it has stayed away for a quiet time. That time doubles whenever the
# condition returns within `_QUIET_SECONDS_MAX`.
_QUIET_SECONDS_MIN = 2.0
_QUIET_SECONDS_MAX = 300.0
_QUEUES_LOGGED_MAX = 20

_log = logging.getLogger("leveret.health")


@dataclass
class _Episode:
    """The latest period in which one condition held."""

    began_at: float
    seen_at: float
    quiet_seconds: float
    has_ended: bool = False


class ConditionLog:
    """Turns the conditions that hold at each moment into a few log lines."""

    def __init__(self) -> None:
        self._episodes: dict[str, _Episode] = {}

    def update(self, active: dict[str, Condition], now: float) -> None:
        for name, condition in active.items():
            last = self._episodes.get(name)
            if last is not None and not last.has_ended:
                last.seen_at = now
                continue
            quiet_seconds = _QUIET_SECONDS_MIN
            if last is not None and now - last.seen_at < _QUIET_SECONDS_MAX:
                quiet_seconds = min(2 * last.quiet_seconds, _QUIET_SECONDS_MAX)
            self._episodes[name] = _Episode(now, now, quiet_seconds)
            _log.warning(
                "%s: %s%s %s", name, condition.sentence, _details(condition), condition.remedy
            )
        for name, episode in self._episodes.items():
            if not episode.has_ended and now - episode.seen_at >= episode.quiet_seconds:
                episode.has_ended = True
                _log.info("%s has ended, after %.0f s.", name, episode.seen_at - episode.began_at)


def _details(condition: Condition) -> str:
    names = [queue.readable_name for queue in condition.queues]
    shown = names[:_QUEUES_LOGGED_MAX] + ["..."] * (len(names) > _QUEUES_LOGGED_MAX)
    text = condition.detail or ", ".join(shown)
    return f" ({text!r})" if text else ""
