"""The order of what clients did and saw, and how much of it must be on disk.

The broker has one journal. So when it promises that one change is durable, that holds too for
all that it had acted on before the change was asked for.
"""

from dataclasses import dataclass


@dataclass(eq=False)
class Moment:
    """Changes that share a moment survive a crash together or not at all."""

    number: int
    heard_before: int
    promised: bool = False
    is_commit: bool = False


LONG_AGO = Moment(0, 0, promised=True)


class History:
    def __init__(self):
        self._count = 0
        self._heard = 0
        self._durable = 0

    def now(self):
        self._count += 1
        return Moment(self._count, self._heard)

    def note_all_heard(self):
        self._heard = self._count

    def note_all_heard_is_durable(self):
        self._durable = self._heard

    def promise(self, moment, with_all_before=True):
        moment.promised = True
        if with_all_before:
            self._durable = max(self._durable, moment.heard_before)

    def is_durable(self, moment):
        return moment is not None and (moment.promised or moment.number <= self._durable)
