"""Builds that each break one rule, to show that the simulation would notice."""

from msgspec.structs import replace

from leveret.cluster.replication.protocol.follower import Follower
from leveret.cluster.replication.protocol.leader import Leader
from leveret.cluster.replication.protocol.member import GroupMember
from leveret.cluster.replication.protocol.recovery import GroupRecovery
from tests.cluster.replication.protocol.storage import ModelReplica
from tests.cluster.replication.protocol.world import Build


def _with(leader=Leader, follower=Follower, recovery=GroupRecovery):
    class BrokenMember(GroupMember):
        def new_leader(self, replica):
            return leader(self, replica)

        def new_follower(self):
            return follower(self)

        def new_recovery(self, last_in_sync):
            return recovery(self, last_in_sync)

    return Build(member=BrokenMember)


class CommitsOnMinimum(Leader):
    """Commits once the minimum has synced, without waiting for the whole in-sync set."""

    def synced_index_of(self, replica_id, node):
        synced_index_of = super().synced_index_of
        synced = sorted(
            (synced_index_of(*replica) for replica in self.required_replicas().items()),
            reverse=True,
        )
        return min(synced_index_of(self.replica.id, ""), synced[self._member.group.minimum - 1])


class CountsAcksByNode(Leader):
    """Credits an in-sync replica with the acks of another replica on its node."""

    def synced_index_of(self, replica_id, node):
        session = self._sessions.get(node)
        return super().synced_index_of(replica_id, node) if session is None else session.acked_index


class IgnoresFence(Follower):
    """Ignores its durable fence, and heeds only the epoch that etcd has shown it."""

    def is_fenced_off(self, epoch):
        return epoch < self._member.group.epoch


class SpeaksBeforeSync(Leader):
    """Begins sessions before its fence and its marker are durable."""

    def has_synced_marker(self):
        return self._appended_index >= self._epoch_start

    def _on_appended(self, index, operations):
        super()._on_appended(index, operations)
        self.reconcile()


class KeepsExtraMessages(ModelReplica):
    """Keeps the messages that its leader does not have."""

    def extra(self, state, live):
        return ()


class NeverDiverges(ModelReplica):
    """Finishes a snapshot although it has settled a message that its leader has."""

    def has_diverged(self, state, live):
        return False


class NeverDefers(ModelReplica):
    """Applies each snapshot chunk at once, even while it is in sync."""

    def add_chunk(self, operations, *, is_deferred):
        super().add_chunk(operations, is_deferred=False)


class CountsOldSet(Leader):
    """Ignores a proposed in-sync set when it commits."""

    def required_replicas(self):
        return self._member.group.in_sync


class CountsNewSet(Leader):
    """Takes a proposed in-sync set for granted when it commits."""

    def required_replicas(self):
        return (self._member.proposal or self._member.group).in_sync


class ListsBehindCommit(Leader):
    """Adds a replica to the in-sync set before that has the commit index."""

    def has_caught_up(self, session):
        return session.acked_index >= self._epoch_start


class ListsWithoutMarker(Leader):
    """Adds a replica to the in-sync set before that has the epoch marker."""

    def has_caught_up(self, session):
        return session.acked_index >= self.commit_index


class TrustsWhoeverAnswers(GroupRecovery):
    """Claims without waiting for the nodes that have not answered."""

    def has_heard_enough(self, statuses):
        return True


class TrustsAnyList(GroupRecovery):
    """Trusts an in-sync set even if one of its nodes has restarted and forgotten a later one."""

    def has_heard_enough(self, statuses):
        lists = [status.last_in_sync.nodes for status in statuses.values() if status.last_in_sync]
        return super().has_heard_enough(statuses) or any(map(set(statuses).issuperset, lists))


class ReusesEpochs(GroupRecovery):
    """Ignores the fences when it chooses the new epoch."""

    def _claim(self, replica, statuses):
        forgetful = {node: replace(status, fence_epoch=0) for node, status in statuses.items()}
        super()._claim(replica, forgetful)


BUILDS = {
    "commit-on-minimum": _with(CommitsOnMinimum),
    "acks-by-node": _with(CountsAcksByNode),
    "no-fence": _with(follower=IgnoresFence),
    "speak-before-sync": _with(SpeaksBeforeSync),
    "no-cut": Build(replica=KeepsExtraMessages),
    "no-divergence-check": Build(replica=NeverDiverges),
    "in-sync-replica-in-chunks": Build(replica=NeverDefers),
    "count-old-set": _with(CountsOldSet),
    "count-new-set": _with(CountsNewSet),
    "list-behind-commit": _with(ListsBehindCommit),
    "list-without-marker": _with(ListsWithoutMarker),
}
# These show only when etcd is restored.
RECOVERY_BUILDS = {
    "recover-from-any": _with(recovery=TrustsWhoeverAnswers),
    "recover-by-old-list": _with(recovery=TrustsAnyList),
    "reuse-epochs": _with(recovery=ReusesEpochs),
}
