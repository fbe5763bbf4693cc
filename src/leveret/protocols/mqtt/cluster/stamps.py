"""Stamps that order the changes of retained messages, whatever the nodes' times of day are.

A stamp is a reading of a hybrid logical clock. Each node runs that clock at the pace of its broker
clock, also while it is stopped, and sets it forward to any later reading that it hears of. So nodes
that have once been linked agree on it, and go on agreeing while they are apart.
"""

from leveret.broker.broker import Broker
from leveret.plugin import Peers
from leveret.protocols.mqtt.state.records import Tables

# A stamp is a time in ms, a counter, and the number of its node, which breaks ties.
_COUNTER_BITS = 12
_NODE_BITS = 8
_AHEAD_KEY = b"clock"


class StampClock:
    """This node's hybrid logical clock."""

    def __init__(self, peers: Peers, broker: Broker) -> None:
        self._peers = peers
        self._broker = broker
        self._scheduler = broker.scheduler
        tables = [Tables(vhost).order for vhost in broker.vhosts.values()]
        stored = [ahead_ms for table in tables if (ahead_ms := table.find(_AHEAD_KEY)) is not None]
        self._ahead_ms = max(stored, default=self._scheduler.wall_ms() - self._scheduler.now_ms)

    def now_ms(self) -> int:
        return self._scheduler.now_ms + self._ahead_ms

    def observe(self, time_ms: int) -> None:
        """Set the clock forward to another node's reading."""
        self._scheduler.read_clock()
        # Readings are rounded. Without the margin, two nodes would push each other ever further.
        if time_ms - 1 > self.now_ms():
            self._ahead_ms = time_ms - 1 - self._scheduler.now_ms
            self.save()

    def observe_stamp(self, stamp: int) -> None:
        self.observe(stamp >> _COUNTER_BITS + _NODE_BITS)

    def next_stamp(self, previous: int) -> int:
        """Return a stamp for a change that is made now, higher than `previous`."""
        time_ms = self.now_ms()
        if self._scheduler.peer_clocks.may_be_outdated():  # Release 0.1 uses the time of day.
            time_ms = max(time_ms, self._scheduler.wall_ms())
        count = max(time_ms << _COUNTER_BITS, (previous >> _NODE_BITS) + 1)
        number = sum(node < self._peers.name for node in self._peers.members())
        return count << _NODE_BITS | number % (1 << _NODE_BITS)

    def save(self) -> None:
        """Store how far the clock is ahead of the broker's. Any virtual host will do for that."""
        for vhost in self._broker.vhosts.values():
            if vhost.deletion is None and not self._broker.stopping:
                table = Tables(vhost).order
                if table.find(_AHEAD_KEY) != self._ahead_ms:
                    table.put(_AHEAD_KEY, self._ahead_ms)
                return
