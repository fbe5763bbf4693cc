"""One node's part in one replicated queue: it follows, stands for election, or leads."""

from msgspec import Struct
from msgspec.structs import replace

from leveret.cluster.replica_group import EPOCH_GAP, ReplicaGroup
from leveret.cluster.replication.protocol.election import Election
from leveret.cluster.replication.protocol.follower import Follower
from leveret.cluster.replication.protocol.interfaces import Copy, Environment
from leveret.cluster.replication.protocol.leader import Leader
from leveret.cluster.replication.protocol.messages import (
    Ack,
    Fenced,
    LastListed,
    Lost,
    Message,
    Poll,
    Ready,
    Standing,
    Took,
)
from leveret.cluster.replication.protocol.recovery import Recovery
from leveret.cluster.replication.protocol.throttle import CatchUpThrottle


class Timing(Struct, frozen=True):
    """In seconds. These affect only how soon service returns, never what is safe."""

    follower: float = 2  # One that owes progress for this long is dropped.
    resign: float = 10  # A leader that cannot commit for this long gives way.
    poll: float = 0.25
    resend: float = 0.2


class GroupMember:
    def __init__(
        self,
        around: Environment,
        copies: list[Copy],
        group: ReplicaGroup,
        revision: int,
        throttle: CatchUpThrottle,
        timing: Timing,
        seed: int,
    ) -> None:
        """`copies` has the oldest first. `seed` is the same on every node. Call `review` next."""
        self.around = around
        self.copies = copies
        self.group = group
        self.revision = revision
        self.throttle = throttle
        self.timing = timing
        self.seed = seed
        self.commit = -1  # The highest index that this node knows to be committed.
        self.proposal: ReplicaGroup | None = None  # Only a new revision settles what became of it.
        self.leader: Leader | None = None
        self.follower = self.new_follower()
        self._election: Election | None = None
        self._recovery = self.new_recovery(None) if group.needs_recovery else None
        self._proposed_nodes: set[str] = set()  # Those that it has tried to list at this revision.
        self._led_epoch = -1
        self._resend_at: float | None = None
        self._heard = (-1, -1)  # The latest epoch and revision that a leader has spoken of.
        self._poll_at = 0.0
        self._is_disk_suspect = False

    def new_leader(self, copy: Copy) -> Leader:
        return Leader(self, copy)

    def new_follower(self) -> Follower:
        return Follower(self)

    def new_recovery(self, last_listed: LastListed | None) -> Recovery:
        return Recovery(self, last_listed)

    def fence(self) -> int:
        return max([copy.fence for copy in self.copies], default=0)

    def highest_epoch(self) -> int:
        return max(self.fence(), self.group.epoch)

    def standing_index(self) -> int:
        """How good a leader it would be. One whose disk hangs would only resign again."""
        copy = self.listed_copy()
        return -1 if copy is None or self._is_disk_suspect else copy.index

    def listed_copy(self) -> Copy | None:
        listed = [copy for copy in self.copies if copy.id in self.group.in_sync]
        return listed[0] if listed and not listed[0].is_retired else None

    # Events

    def on_group(self, group: ReplicaGroup, revision: int) -> None:
        if revision <= self.revision:
            return
        if group.forced_epoch != self.group.forced_epoch:
            self.commit = -1
        self._recovery = self.new_recovery(self._last_listed()) if group.needs_recovery else None
        self.group, self.revision, self._proposed_nodes = group, revision, set()
        self.proposal = self._resend_at = self._election = None
        self._poll_at = 0.0
        if self.leader is not None and (group.epoch != self.leader.epoch or not self._is_named()):
            self._step_down()
        self.follower.on_group()
        self.discard_spare_copies()
        self.review()

    def on_link(self, node: str) -> None:
        """It has come up or gone down. What was on its way may be lost."""
        self.follower.on_link(node)
        if node in self.group.nodes:
            self._poll_at = 0.0
            if self.leader is not None:
                self.leader.end_session(node)
            if self._election is not None:
                self._election.on_link(node)
            self.review()

    def on_message(self, node: str, message: Message) -> None:
        leader = self.leader
        if isinstance(message, Ack | Ready | Took | Lost):
            if leader is not None:
                leader.receive(node, message)
        elif isinstance(message, Poll):
            epoch, index = self.group.epoch, self.standing_index()
            holding = None if self._recovery is None else self._recovery.holding()
            state = self.commit, self._has_leader(), self.revision, holding
            self.around.send(node, Standing(epoch, index, *state))
            if leader is not None:
                leader.greet(node)
            if self._election is not None and message.epoch == epoch:
                self._election.on_poll(node)
        elif isinstance(message, Standing):
            if message.has_leader and (node, message.epoch) == (
                self.group.leader,
                self.group.epoch,
            ):
                self.hear_of(message.epoch, message.revision)
            if self._election is not None:
                self._election.on_standing(node, message)
                self.review()
            if self._recovery is not None:
                self._recovery.on_standing(node, message)
                self.review()
        else:
            if leader is not None and message.epoch > leader.epoch:
                self._step_down()
            if not isinstance(message, Fenced):
                self.follower.receive(node, message)

    def on_damage(self) -> None:
        """A copy has been retired."""
        if self.leader is not None and self.leader.copy.is_retired:
            self._step_down()
        if self.follower.copy is not None and self.follower.copy.is_retired:
            self.follower.give_up()
        if self.listed_copy() is None:
            self.proposal = self._resend_at = None  # It might leave only this copy listed.
        self.review()

    def tick(self) -> bool:
        """False if it needs no more, until it asks."""
        if self.leader is None and self._has_leader():
            self.proposal = self._resend_at = None  # A claim that there is no more need for.
        if self._resend_at is not None and self.around.now() >= self._resend_at:
            assert self.proposal is not None
            self.propose(self.proposal)
        self.review()
        is_busy = self._awaits_leader() if self.leader is None else not self.leader.is_at_rest()
        is_busy = is_busy or (self._recovery is not None and self._recovery.best_copy() is not None)
        return is_busy or self._election is not None or self._resend_at is not None

    def review(self) -> None:
        """Also call this when the group's shape changes, or who may lead."""
        if self._recovery is not None:
            self._recovery.review()
            return
        copy, group = self.listed_copy(), self.group
        if self.leader is None and self._is_named():
            if copy is not None and self._led_epoch < group.epoch and self.fence() <= group.epoch:
                self._lead(copy)
            elif self.proposal is None:
                self.resign()
        if self.leader is not None:
            self.leader.review()
            return
        self._poll_leader()
        if copy is None or self._has_leader() or self._is_named():
            self._election = None
        elif self.proposal is None:
            self._election = self._election or Election(self)
            self.around.request_ticks()
            self._election.review(copy)

    def end(self) -> None:
        """The queue is deleted, or the node stops."""
        self._step_down()
        self.follower.end_session()
        self.proposal = self._resend_at = self._election = self._recovery = None

    # For its parts

    def propose(self, group: ReplicaGroup) -> None:
        def ended() -> None:
            if self.proposal is group:
                self._resend_at = self.around.now() + self.timing.resend
                self.around.request_ticks()

        self.proposal, self._resend_at = group, None
        self._proposed_nodes.update(group.in_sync.values())
        self.around.propose(group, self.revision, ended)

    def resign(self) -> None:
        def on_synced() -> None:
            self._is_disk_suspect = False

        if self.leader is not None:
            self._is_disk_suspect = True
            self.leader.copy.sync(on_synced)
        self.propose(replace(self.group, leader="", boot_id=""))

    def hear_of(self, epoch: int, revision: int) -> None:
        self._heard = max(self._heard, (epoch, revision))
        self.discard_spare_copies()

    def propose_epoch(self, leader: str, own: Copy, in_sync: dict[int, str]) -> None:
        group = self.group
        self.propose(
            replace(
                group,
                epoch=group.epoch + 1,
                leader=leader,
                boot_id=self.around.boot_id_of(leader),
                in_sync=in_sync,
                floor=max(group.floor, own.reach()) + EPOCH_GAP,
            )
        )

    def create_copy(self) -> Copy:
        self.copies.append(self.around.create_copy())
        return self.copies[-1]

    def discard_spare_copies(self) -> None:
        """Only on the word of etcd or of a leader, and never one that is listed."""
        group, filled = self.group, self.leader.copy if self.leader else self.follower.copy
        if group.needs_recovery:
            return
        is_removed = self._is_removed()
        if is_removed:
            self.follower.end_session()
        is_replaced = filled is not None and filled.id in group.in_sync
        for copy in [copy for copy in self.copies if copy.id not in group.in_sync]:
            is_spare = (
                filled is not None and copy is not filled and (is_replaced or not copy.is_retired)
            )
            if is_removed or is_spare:
                self.copies.remove(copy)
                copy.discard()

    def _last_listed(self) -> LastListed | None:
        """The nodes that were listed as in sync just before a restore of etcd.

        None if that is not certain, as when an earlier process of this node may have listed others.
        """
        group = self.group
        if group.needs_recovery or (group.leader == self.around.node and not self._is_named()):
            return None
        return LastListed(self.revision, {*group.in_sync.values(), *self._proposed_nodes})

    def _is_removed(self) -> bool:
        """A watch that lags may show a time before the leader added this node, or added it back."""
        group, (epoch, revision) = self.group, self._heard
        if self.around.node in group.nodes:
            return False
        return self.fence() < group.epoch or (self.fence() <= epoch and revision <= self.revision)

    def _poll_leader(self) -> None:
        """Its hello may have come before this replica existed. If none is due, its answer helps."""
        if self._awaits_leader() and self.around.now() >= self._poll_at:
            self._poll_at = self.around.now() + self.timing.follower / 2
            self.around.send(self.group.leader, Poll(self.group.epoch))
            self.around.request_ticks()

    def _awaits_leader(self) -> bool:
        return self._heard[0] < self.group.epoch and self.leader is None and self._has_leader()

    def _is_named(self) -> bool:
        return (self.group.leader, self.group.boot_id) == (self.around.node, self.around.boot_id)

    def _has_leader(self) -> bool:
        leader, around = self.group.leader, self.around
        if leader in (around.node, ""):
            return self.leader is not None
        return around.is_up(leader) and around.boot_id_of(leader) == self.group.boot_id

    def _lead(self, copy: Copy) -> None:
        self._led_epoch, self._election = self.group.epoch, None
        self.follower.on_leading()
        self.leader = self.new_leader(copy)
        self.leader.begin()
        self.discard_spare_copies()

    def _step_down(self) -> None:
        leader, self.leader = self.leader, None
        if leader is not None:
            leader.end()
