"""Lets the nodes agree without etcd on who may change a definition.

Invariant: a node changes a definition without etcd only while every node that may be routing has
reserved its key for that node. A node plans no write to a key that it has reserved.

A node asks the others one by one, in the order of their names, so that of two rivals one wins.
Each also reports its own writes to that key that are *in doubt*: sent to etcd, with no known
outcome. A declare in doubt has been confirmed to nobody, so the winner gives it a tombstone.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from msgspec import Struct

from leveret.broker.broker import Broker
from leveret.broker.errors import RefusalError
from leveret.cluster.definitions import keys
from leveret.cluster.definitions.provisional import ProvisionalDefinitions
from leveret.cluster.errors import PeerDownError
from leveret.cluster.links.control import ControlLink
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.peer import Peer
from leveret.cluster.metadata.operations import Change
from leveret.cluster.tasks import Signal

_RESERVE = "provisional.reserve"
_RELEASE = "provisional.release"
_ROUND_TRIP = "provisional.round_trip"


class Purpose(IntEnum):
    """What is to happen at a key."""

    CREATE = 0  # A queue or an exchange, whose name must be free.
    CREATE_REPLICATED = 1  # Only etcd can do that, and no tombstone undoes it.
    DELETE = 2
    KEEP = 3  # An auto-delete exchange has a new binding, so no deletion may be in doubt.
    BIND = 4


class Intent(Struct, frozen=True):
    """A change that a node wants to make."""

    purpose: Purpose
    key: str
    record_id: int


class _Answer(Struct):
    is_granted: bool
    rivals: list[int] = []  # The ids of the other declares of that name that are in doubt.


@dataclass(frozen=True)
class _Reservation:
    peer: Peer | None  # None for this node.
    link: ControlLink | None
    granted_at: float


class Reservations:
    """The keys that this node has reserved, and its writes that are in doubt."""

    def __init__(
        self, broker: Broker, members: Members, provisional: ProvisionalDefinitions
    ) -> None:
        self._broker = broker
        self._members = members
        self._provisional = provisional
        self._by_key: dict[str, _Reservation] = {}
        self._in_doubt: dict[str, dict[Intent, None]] = {}  # By key.
        self._released = Signal()
        members.handle(_RESERVE, Intent, self._grant, after_metadata=True)
        members.handle(_RELEASE, str, self._release, after_metadata=True)
        members.handle(_ROUND_TRIP, type(None), lambda _peer, _body: None, after_metadata=True)
        members.on_reevaluated.append(self._release_abandoned)
        members.mirror.subscribe(self._on_revision)

    def is_reserved(self, key: str) -> bool:
        return key in self._by_key

    async def wait_until_released(self, key: str) -> None:
        """Wait until the key's present reservation has ended, if it has one."""
        if (reservation := self._by_key.get(key)) is not None:
            await self._released.until(lambda: self._by_key.get(key) is not reservation)

    def add_doubt(self, intent: Intent) -> None:
        self._in_doubt.setdefault(intent.key, {})[intent] = None

    def is_in_doubt(self, intent: Intent) -> bool:
        return intent in self._in_doubt.get(intent.key, ())

    def remove_doubt(self, intent: Intent) -> None:
        if self.is_in_doubt(intent):
            del self._in_doubt[intent.key][intent]
            if not self._in_doubt[intent.key]:
                del self._in_doubt[intent.key]

    def _on_revision(self, revision: int, changes: list[Change]) -> None:
        if self._in_doubt and any(change.key == keys.FENCE for change in changes):
            self._in_doubt.clear()

    # Asking

    def links(self) -> dict[str, ControlLink] | None:
        """Return the link to each node that must agree. None if the nodes cannot agree now."""
        members, links = self._members, dict[str, ControlLink]()
        if members.pause_reason is not None or self._broker.scheduler.peer_clocks.may_be_outdated():
            return None
        for peer in members.peers.values():
            if peer.may_be_routing() and not peer.is_leaving:
                if peer.control is None or peer.is_silent or not peer.has_initial_state:
                    return None
                links[peer.name] = peer.control
        return links

    @contextlib.contextmanager
    def releasing(self, key: str) -> Iterator[list[str]]:
        """Yield a list for `reserve`, and at the end release the key on the nodes in it."""
        asked: list[str] = []
        try:
            yield asked
        finally:
            for node in reversed(asked):
                if node == self._members.local_name:
                    self._release(None, key)
                else:
                    self._members.send(node, _RELEASE, key)

    async def reserve(self, intent: Intent, asked: list[str]) -> list[int] | None:
        """Reserve a key on all nodes. Return the ids of the rivals in doubt, or None if refused.

        The caller must make its change in the same turn. It may ask for a key once at a time.
        """
        members, links, rivals = self._members, self.links(), list[int]()
        if links is None:
            return None
        deadline = members.now() + members.timing.silence_timeout
        for node in sorted([members.local_name, *links]):
            asked.append(node)
            answer = await self._ask(node, intent)
            if not answer.is_granted:
                return None
            rivals += answer.rivals
        # etcd may have brought a namesake meanwhile, and a lost link ends a reservation.
        is_current = self.links() == links and members.now() < deadline
        return rivals if is_current and self._is_possible(intent) else None

    async def has_reached_all(self) -> bool:
        """Return whether every node that must agree has handled all that was sent to it so far."""
        links = self.links()
        try:
            for node in links or ():
                await self._members.call_unless_silent(node, _ROUND_TRIP, None, type(None))
        except (PeerDownError, RefusalError):
            return False
        return links is not None and self.links() == links

    async def _ask(self, node: str, intent: Intent) -> _Answer:
        if node == self._members.local_name:
            return self._grant(None, intent)
        with contextlib.suppress(PeerDownError, RefusalError, TimeoutError):
            async with asyncio.timeout(self._members.timing.silence_timeout):
                return await self._members.call_unless_silent(node, _RESERVE, intent, _Answer)
        return _Answer(is_granted=False)

    # Granting

    def _grant(self, peer: Peer | None, intent: Intent) -> _Answer:
        if intent.key in self._by_key or not self._is_possible(intent):
            return _Answer(is_granted=False)
        link = None if peer is None else peer.control
        self._by_key[intent.key] = _Reservation(peer, link, self._members.now())
        rivals = [
            doubt.record_id
            for doubt in self._in_doubt.get(intent.key, ())
            if doubt.purpose is intent.purpose is Purpose.CREATE and doubt != intent
        ]
        return _Answer(is_granted=True, rivals=rivals)

    def _is_possible(self, intent: Intent) -> bool:
        key = intent.key
        if intent.purpose is Purpose.KEEP:
            return not self.is_in_doubt(Intent(Purpose.DELETE, key, intent.record_id))
        if intent.purpose is not Purpose.CREATE:
            return True
        if any(doubt.purpose is Purpose.CREATE_REPLICATED for doubt in self._in_doubt.get(key, ())):
            return False
        if key in self._members.mirror.entries and not self._provisional.is_outdated(key):
            return False
        vhost_name, name = keys.names_in(key)
        vhost = self._broker.vhosts.get(vhost_name)
        if vhost is None:
            return False
        is_queue = key.startswith("q/")
        removal = vhost.removals.in_progress_for("queue" if is_queue else "exchange", name)
        return removal is None and name not in (vhost.queues if is_queue else vhost.exchanges)

    def _release(self, peer: Peer | None, key: str) -> None:
        if key in self._by_key and self._by_key[key].peer is peer:
            del self._by_key[key]
            self._released.fire()

    def _release_abandoned(self) -> None:
        """End the reservations whose link is lost, once no change can be on its way for them."""
        for key, reservation in list(self._by_key.items()):
            peer = reservation.peer
            if peer is None or peer.control is reservation.link:
                continue
            is_old = self._members.now() > reservation.granted_at + peer.timing.node_lease
            if peer.has_initial_state or not peer.may_be_routing() or is_old:
                self._release(peer, key)
