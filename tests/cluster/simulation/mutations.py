"""Faults that the cluster once had, put back in to show that the simulation finds them.

Each mutation patches the broker's source, so it must run in a process of its own that imports the
interpreted source. test_mutations.py does that. To read the trace of one:

    python -m tests.cluster.simulation --mutation NAME
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

from tests.cluster.simulation.run import Focus, simulate

_SEEDS_MAX = 1500
_NEVER_MS = 1 << 61


@dataclass(frozen=True)
class Mutation:
    """A patch, the features and faults that expose it, and what the checks then say."""

    patch: Callable[[], None]
    focus: Focus
    violation: str
    seed: int

    def find_seed(self):
        """Apply the patch, and return the first seed that catches it, or None.

        The search starts at the recorded seed. It goes on from there, since any change to the
        source can change what a seed does.
        """
        self.patch()
        for seed in range(self.seed, self.seed + _SEEDS_MAX):
            if self.violation in simulate(seed, self.focus).failure:
                return seed
        return None


MUTATIONS = {}


def _mutation(features, faults, violation, seed):
    def register(patch):
        focus = Focus(tuple(features.split()), tuple(faults.split()))
        MUTATIONS[patch.__name__] = Mutation(patch, focus, violation, seed)

    return register


def _replace(path, replacement):
    """Replace `module:Class.method` or `module:function`. The original comes as first argument."""
    module, _, name = path.partition(":")
    owner_name, _, name = name.rpartition(".")
    owner = pkgutil.resolve_name(f"leveret.{module}:{owner_name}")
    original = getattr(owner, name)
    setattr(owner, name, lambda *given, **named: replacement(original, *given, **named))


def _return(path, value):
    _replace(path, lambda *_, **__: value)


def _return_at_once(path, value):
    async def replacement(*_, **__):
        return value

    _replace(path, replacement)


# A deposed leader acts on its stale replica


def _ignore_leader_lease():
    _return("storage.replica.replicator:LogReplicator.holds_leader_lease", True)


def _never_hold_publishes():
    """Take out the hold, which also keeps a thawed node from publishing or dead-lettering."""
    _return("cluster.node:ClusterNode._hold_publishes", None)


def _take_all_for_committed():
    def append(original, replicator, subqueue, *rest):
        original(replicator, subqueue, *rest)
        subqueue.committed_until = _NEVER_MS

    _replace("storage.replica.replicator:LogReplicator.append", append)


@_mutation("unused_queues", "freeze", "was deleted while in use", seed=7)
def deposed_leader_deletes_its_queue():
    def compare_only_the_queue(original, plans, queue):
        proposal = original(plans, queue)
        if proposal is not None:
            del proposal.compares[1:]
        return proposal

    _return("cluster.definitions.plans:Plans._still_leads", True)
    _replace("cluster.definitions.plans:Plans.delete_queue", compare_only_the_queue)
    _return("cluster.definitions.queue_deletions:QueueDeletions._can_reach_all_peers", True)


@_mutation("ttl dead_lettering", "deposed_leader", "was acked, and dead-lettered too", seed=15)
def deposed_leader_dead_letters_acked_messages():
    _never_hold_publishes()
    _ignore_leader_lease()
    _take_all_for_committed()


@_mutation("deduplication", "deposed_leader", "was lost", seed=13)
def deposed_leader_confirms_by_a_stale_key():
    _never_hold_publishes()
    _replace("broker.queue.features.deduplication:barrier", lambda _, backlog: backlog.committed())


@_mutation("", "deposed_leader", "without the redelivered flag", seed=6)
def deposed_leader_delivers_its_backlog_again():
    _ignore_leader_lease()


@_mutation("majority", "freeze", "from one disk", seed=1)
def leader_delivers_what_no_majority_has():
    _take_all_for_committed()


# Messages between queues are dropped, blocked or reordered


@_mutation("dead_lettering", "crash queue_deletion", "was lost", seed=9)
def deletion_drops_dead_letters_under_way():
    _return("broker.queue.queue:Queue.has_messages_to_move", False)


@_mutation("ttl dead_lettering unused_queues", "crash", "was lost", seed=224)
def expiry_of_a_queue_drops_dead_letters_under_way():
    _return("broker.queue.local.feature_host:FeatureHost.moving_count", 0)


@_mutation("down_target", "", "was held up by a target that was down", seed=0)
def down_target_holds_up_the_others():
    def may_send(original, sender, target, work):
        return (target.is_failing or not sender.is_stuck()) and original(sender, target, work)

    _replace("broker.queue.moves.retrying_sender:RetryingSender._may_send", may_send)


@_mutation("down_target", "", "overtook", seed=0)
def newer_dead_letters_overtake_those_that_waited():
    def retry_at_the_back(_, sender, target, entry, message, obstacle):
        sender._push(target, message, entry.deliveries)
        sender._remove(target, entry)
        sender._retry_later(target, obstacle)

    _replace("broker.queue.moves.retrying_sender:RetryingSender._on_failure", retry_at_the_back)


@_mutation("length_limit", "", "kept", seed=56)
def transaction_reserves_no_room():
    _return("broker.queue.local.local_queue:LocalQueue.has_room_for", True)


@_mutation("operator_move", "hand_over", "was lost", seed=141)
def held_move_pushes_a_message_out_at_the_new_leader():
    def publish(original, queue, message, options, outcome):
        options.refuse_if_full = False
        return original(queue, message, options, outcome)

    _replace("cluster.forwarding.client.failover:publish_locally", publish)


# Deliveries that no client saw are counted, or wait where nobody can have them


@_mutation("delivery_limit paging", "", "died as 'delivery_limit' without that cause", seed=24)
def unseen_deliveries_are_counted():
    def count_all(_, proxy, *__, **___):
        proxy.mark_delivered(proxy.session.last_tag)

    _replace("cluster.forwarding.server.consumer_proxy:ConsumerProxy._take_back", count_all)


@_mutation("delivery_limit", "hand_over", "died as 'delivery_limit' without that cause", seed=24)
def hand_over_takes_a_job_past_its_limit():
    _return("cluster.forwarding.forwarding:_keep_within_delivery_limit", None)


@_mutation("busy_consumer", "", "waited for a busy consumer", seed=0)
def new_leader_sends_to_a_busy_consumer():
    def grant_credit_anyway(original, consumer):
        if consumer._subscription and consumer._pause is not None and consumer._pause.done:
            consumer._pause = None
            consumer._send_credit(consumer._window.open())
        return original(consumer)

    path = "cluster.forwarding.client.remote_consumer:RemoteConsumer.deliver_waiting"
    _replace(path, grant_credit_anyway)


@_mutation("single_active_consumer", "", "had two active consumers", seed=5)
def next_active_consumer_starts_at_the_cancel():
    def remove(original, consumers, consumer):
        original(consumers, consumer)
        unacked, consumer.unacked = consumer.unacked, 0
        consumers.on_inactive_and_settled(consumer)
        consumer.unacked = unacked

    _replace("broker.queue.consumers:Consumers.remove", remove)


# Restoring the metadata store destroys messages


@_mutation("late_binding", "store_rollback", "was lost", seed=1)
def absent_key_deletes_a_queue():
    _return_at_once("cluster.restore.detector:RestoreDetector._repair_if_restored", False)
    _return("cluster.restore.orphans:OrphanedQueues._must_keep", False)


@_mutation("", "store_rollback_while_stopped", "was lost", seed=33)
def restored_list_of_replicas_is_trusted():
    _replace("cluster.replica_group:ReplicaGroup.reset_for_recovery", lambda _, group: group)


# Streams


@_mutation("streams", "partition", "was read from one disk", seed=0)
def stream_is_read_before_the_commit():
    def seal(original, writer):
        original(writer)
        writer._log.commit(writer._log.end_offset)

    _replace("cluster.replication.stream.entries:EntryWriter._seal", seal)


@_mutation("streams", "partition", "names messages", seed=1)
def stream_follower_keeps_its_tail():
    path = "cluster.replication.stream.catch_up:common_end"
    _replace(path, lambda _, _epochs, end, _leader_epochs, leader_end: min(end, leader_end))


@_mutation("streams", "lost_disk", "the copies of the stream differ", seed=0)
def stream_catch_up_leaves_out_the_tracking():
    _return("storage.stream.log:StreamLog.apply_snapshot", None)


@_mutation("streams", "partition", "had two active members", seed=25)
def stream_leader_ignores_earlier_leases():
    _return("cluster.replication.stream.group_leases:GroupLeases.wait_out_earlier_leases", None)


# Others


@_mutation("back_pressure", "", "bytes ahead", seed=1)
def last_queue_of_a_fan_out_lifts_the_back_pressure():
    def publish(original, sender, peer, message, options, outcome):
        outcome._pause = None
        original(sender, peer, message, options, outcome)

    _replace("cluster.forwarding.client.publish_sender:PublishSender.publish", publish)


@_mutation("late_binding", "firewall", "'late' was lost", seed=97)
def node_behind_a_firewall_routes_by_stale_bindings():
    _never_hold_publishes()


@_mutation("queue_history", "deposed_leader", "is not in the history", seed=74)
def history_stays_on_the_leader():
    _return("storage.history.writer:HistoryWriter._send", None)
    _return("cluster.replication.queue_replica:QueueReplica._shared_history", None)
