"""Ways to break one rule each. Compiled code cannot be patched, so they tamper with its state.

Each is called once after a recovery, with `is_first` set, and then before every turn.
"""

from leveret.broker.queue.features.deduplication import Deduplication
from leveret.broker.queue.features.delays import Delays
from leveret.broker.queue.features.groups import Groups
from leveret.broker.queue.local.local_queue import feature_of


def _features(node, feature):
    return filter(None, (feature_of(queue, feature) for queue in node.vhost.queues.values()))


def _make_due_early(entries):
    for entry in entries:
        entry.deadline_ms -= 20


def store_keys_in_a_later_batch(node, _is_first):
    writes = node.store.journal._final_writes
    while writes:
        node.host.call_later(200, writes.pop())


def forget_keys_at_restart(node, is_first):
    for keys in _features(node, Deduplication) if is_first else ():
        keys._table.clear()


def keep_keys_after_settling(node, _is_first):
    for keys in _features(node, Deduplication):
        for shard in keys._table.shards:
            words = shard.words
            for at in range(2, len(words), 3):
                if words[at] < 0:
                    words[at] = node.host.now_ms() + 60_000


def forget_holds_at_restart(node, is_first):
    for groups in _features(node, Groups) if is_first else ():
        groups._holding_subqueues.clear()


def let_go_of_groups_at_delivery(node, _is_first):
    for groups in _features(node, Groups):
        groups._holders.clear()
        groups.on_purged()


def stop_looking_past_a_held_group(node, _is_first):
    for groups in _features(node, Groups):
        is_held = groups.held() > 0
        groups._share = 0 if is_held else 1 << 30
        groups._budget.limit = -1


def release_delays_early(node, _is_first):
    for delays in _features(node, Delays):
        _make_due_early(delays.delayed.tail)
        delays._is_check_due = True


def forget_waits_at_restart(node, is_first):
    for delays in _features(node, Delays) if is_first else ():
        for entry in delays.retries.tail:
            entry.deadline_ms = 0


def release_delays_out_of_order(node, _is_first):
    for delays in _features(node, Delays):
        for entry in delays.delayed.tail[:1]:
            entry.deadline_ms = max(entry.deadline_ms, node.host.now_ms() // 500 * 500 + 100)


# Each with a queue to try it on, and what the oracle should say.
SABOTAGE = (
    (store_keys_in_a_later_batch, "once", "duplicate was let in"),
    (forget_keys_at_restart, "once", "duplicate was let in"),
    (keep_keys_after_settling, "unique", "was lost"),
    (forget_holds_at_restart, "grouped-retrying", "group was reordered"),
    (let_go_of_groups_at_delivery, "grouped", "two messages of a group are out"),
    (stop_looking_past_a_held_group, "grouped", "groups that are not stuck"),
    (release_delays_early, "plain", "message came early"),
    (forget_waits_at_restart, "retrying", "retry came early"),
    (release_delays_out_of_order, "plain", "order of due times"),
)
