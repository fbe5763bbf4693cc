"""Builds that each break one rule, to show that the simulation would notice."""

from msgspec.structs import replace

from leveret.cluster.replication.protocol.follower import Follower
from leveret.cluster.replication.protocol.leader import Leader
from leveret.cluster.replication.protocol.member import GroupMember
from leveret.cluster.replication.protocol.recovery import Recovery
from tests.cluster.replication.protocol.storage import ModelCopy
from tests.cluster.replication.protocol.world import Build


def _with(leader=Leader, follower=Follower, recovery=Recovery):
    class BrokenReplica(GroupMember):
        def new_leader(self, copy):
            return leader(self, copy)

        def new_follower(self):
            return follower(self)

        def new_recovery(self, last_listed):
            return recovery(self, last_listed)

    return Build(replica=BrokenReplica)


class CommitsOnMinimum(Leader):
    def synced_on(self, copy_id, node):
        synced_on = super().synced_on
        synced = sorted((synced_on(*copy) for copy in self.counted().items()), reverse=True)
        return min(synced_on(self.copy.id, ""), synced[self.replica.group.minimum - 1])


class CountsAcksByNode(Leader):
    def synced_on(self, copy_id, node):
        session = self._sessions.get(node)
        return super().synced_on(copy_id, node) if session is None else session.acked


class IgnoresFence(Follower):
    """It still heeds the epoch that etcd has shown it."""

    def is_fenced_off(self, epoch):
        return epoch < self._replica.group.epoch


class SpeaksBeforeSync(Leader):
    def may_speak(self):
        return self._appended >= self._floor

    def _on_appended(self, index, operations):
        super()._on_appended(index, operations)
        self.review()


class KeepsExtraMessages(ModelCopy):
    def extra(self, state, live):
        return ()


class NeverDiverges(ModelCopy):
    def has_diverged(self, state, live):
        return False


class NeverDefers(ModelCopy):
    def add(self, operations, is_deferred):
        super().add(operations, False)


class CountsOldSet(Leader):
    def counted(self):
        return self.replica.group.in_sync


class CountsNewSet(Leader):
    def counted(self):
        return (self.replica.proposal or self.replica.group).in_sync


class ListsBehindCommit(Leader):
    def has_caught_up(self, session):
        return session.acked >= self._floor


class ListsWithoutMarker(Leader):
    def has_caught_up(self, session):
        return session.acked >= self.commit


class TrustsWhoeverAnswers(Recovery):
    def has_heard_enough(self, holdings):
        return True


class TrustsAnyList(Recovery):
    """It goes by a list even if a node on it has restarted, and forgotten a later one."""

    def has_heard_enough(self, holdings):
        lists = [each.last_listed.nodes for each in holdings.values() if each.last_listed]
        return super().has_heard_enough(holdings) or any(map(set(holdings).issuperset, lists))


class ReusesEpochs(Recovery):
    def _claim(self, copy, holdings):
        forgetful = {node: replace(each, fence=0) for node, each in holdings.items()}
        super()._claim(copy, forgetful)


BUILDS = {
    "commit-on-minimum": _with(CommitsOnMinimum),
    "acks-by-node": _with(CountsAcksByNode),
    "no-fence": _with(follower=IgnoresFence),
    "speak-before-sync": _with(SpeaksBeforeSync),
    "no-cut": Build(copy=KeepsExtraMessages),
    "no-divergence-check": Build(copy=NeverDiverges),
    "listed-copy-in-parts": Build(copy=NeverDefers),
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
