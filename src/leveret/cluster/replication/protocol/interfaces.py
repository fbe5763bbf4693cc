"""What the state machine asks of storage, of the network and of etcd."""

from collections.abc import Callable
from typing import Protocol

from leveret.cluster.replica_group import ReplicaGroup, TargetPlacement
from leveret.cluster.replication.protocol.messages import Cursors, Message, Operations, Remainder


class Copy(Protocol):
    """One node's copy of a queue. Its changes reach the disk in order, each whole or not at all."""

    @property
    def id(self) -> int: ...

    @property
    def fence(self) -> int:
        """The highest epoch that it has seen."""

    @property
    def index(self) -> int:
        """Of its last entry, synced or not."""

    @property
    def is_retired(self) -> bool:
        """It is damaged. It neither leads nor follows."""

    @property
    def is_restored(self) -> bool:
        """From a backup, and it has neither led nor been reconciled since."""

    def reach(self) -> int:
        """No index or position that it has is higher."""

    def raise_fence(self, epoch: int) -> None: ...

    def sync(self, done: Callable[[], None]) -> None:
        """Call `done` later, when all changes so far are durable."""

    def discard(self) -> None: ...

    # While it leads

    def begin_epoch(self, floor: int, appended: Callable[[int, Operations], None]) -> None:
        """Append a marker at `floor` or above. Later, `appended` gets it and each entry after."""

    def commit(self, index: int) -> None: ...

    def end_epoch(self) -> None:
        """What is not committed by now may or may not last."""

    def between_entries(self, call: Callable[[], None]) -> None:
        """Now or soon: when every change that it has is part of an entry."""

    def remainder(self, cursors: Cursors) -> Remainder | None:
        """Between entries. None if too much is missing for one message."""

    def read(self, cursors: Cursors, use: Callable[[Operations], None]) -> None:
        """Later, give `use` some live messages from `cursors` on, and move those past them."""

    # While it follows

    def cursors(self) -> Cursors: ...

    def add(self, operations: Operations, is_deferred: bool) -> None:
        """A part. A deferred one has no effect before `reconcile`."""

    def forget_deferred(self) -> None: ...

    def reconcile(self, remainder: Remainder) -> bool:
        """False, with nothing changed, if it has settled a message that the leader still has."""

    def apply(self, index: int, operations: Operations) -> None: ...


class Environment(Protocol):
    """Of one queue on one node."""

    @property
    def node(self) -> str: ...

    @property
    def boot_id(self) -> str: ...

    def now(self) -> float:
        """In seconds."""

    def request_ticks(self) -> None:
        """Call `Replica.tick` about every 50 ms, until it returns False."""

    def all_nodes(self) -> list[str]:
        """Every node of the cluster, whether or not it runs or has a copy."""

    def is_up(self, node: str) -> bool:
        """Whether there is a link. `Replica.on_link` is called when that changes."""

    def boot_id_of(self, node: str) -> str:
        """Of this node too. Empty for another whose lease has ended, so that it is replaced."""

    def send(self, node: str, message: Message) -> None: ...

    def is_overloaded(self, node: str) -> bool:
        """Whether too much waits for the link to another node, or for this node's own disk."""

    def propose(self, group: ReplicaGroup, revision: int, ended: Callable[[], None]) -> None:
        """Compare and swap. `ended` says nothing of the outcome: it may even come later."""

    def shape(self, group: ReplicaGroup) -> TargetPlacement: ...

    def may_lead(self, node: str) -> bool:
        """False for one that is being drained."""

    def create_copy(self) -> Copy:
        """An empty one, with a new id."""

    def serve(self, copy: Copy) -> None:
        """The queue may now change this copy, and clients may use it."""

    def stop_serving(self) -> None:
        """Also called if it was not being served."""

    def alarm(self, problem: str) -> None: ...
