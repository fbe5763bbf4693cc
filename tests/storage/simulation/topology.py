"""What clients have declared and bound, and which of those states a recovery may find."""

from collections import Counter

from tests.storage.simulation.errors import require
from tests.storage.simulation.history import LONG_AGO
from tests.storage.simulation.queues import DELAYED_EXCHANGE, EXCHANGES, KINDS, PARKED


def definitions_in(vhost):
    """Return the definitions, less the parking queue, which the broker declares when it likes."""
    found = {("queue", name) for name in vhost.queues if name != PARKED}
    for name in (*EXCHANGES, DELAYED_EXCHANGE):
        if name in vhost.exchanges:
            found.add(("exchange", name))
            bindings = vhost.exchanges[name].bindings.values()
            found.update(("binding", name, binding.destination.name) for binding in bindings)
    return found


def is_stored(definition):
    return definition[0] == "exchange" or KINDS[definition[-1]].durable


class Topology:
    def __init__(self, history):
        self._history = history
        self.defined = {}  # Each definition, with the moment that made it.
        self.deletions = Counter()  # Tells a queue from an earlier one of its name.
        self._states = [(LONG_AGO, set())]

    def names(self, what):
        return [definition[1] for definition in self.defined if definition[0] == what]

    def route(self, exchange, key):
        if not exchange:
            return [key]
        return [other[2] for other in self.defined if other[:2] == ("binding", exchange)]

    def add(self, definition):
        """Record a declaration, and return the moment that its answer promises to be durable."""
        if definition not in self.defined:
            self.defined[definition] = self._history.now()
            self._record(self.defined[definition])
        return self.defined[definition]

    def remove(self, definition):
        del self.defined[definition]
        if definition[0] != "binding":
            name = definition[1]
            self.deletions[name] += 1
            self.defined = {
                other: at for other, at in self.defined.items() if name not in other[1:]
            }
        moment = self._history.now()
        self._record(moment)
        return moment

    def check_recovered(self, found):
        durable = [self._history.is_durable(moment) for moment, _ in self._states]
        oldest = max(index for index, is_durable in enumerate(durable) if is_durable)
        allowed = [state for _, state in self._states[oldest:]]
        require(found in allowed, "definitions were lost or came back", sorted(found ^ allowed[0]))
        self.defined = dict.fromkeys(sorted(found), LONG_AGO)
        self._states = [(LONG_AGO, found)]

    def _record(self, moment):
        self._states.append((moment, set(filter(is_stored, self.defined))))
