"""`leveret leave-cluster`: makes a stopped node a single broker again, with its messages."""

import shutil

from leveret.broker.queue.redelivery import flag_all_as_redelivered
from leveret.broker.records import ParameterRecord, encode_record
from leveret.cluster.single_broker import LeavingPlan, QueueOutcome
from leveret.server.offline.stopped_node import Confirm, StoppedNode, stopped_node
from leveret.server.settings import Settings
from leveret.storage.disk import sync_directory
from leveret.storage.layout import ETCD, ETCD_SNAPSHOT, RESTORED_MARK
from leveret.storage.repair.reassigning import reassign_backlogs
from leveret.storage.repair.report import pluralize

_NAMES_MAX = 20


async def make_single_broker(settings: Settings, confirm: Confirm) -> list[str]:
    """Convert the data directory, and return what to tell the operator."""
    path = settings.data_path()
    async with stopped_node(settings) as node:
        store, name = node.broker.store, node.record.name
        plan = LeavingPlan(
            node.record,
            node.records,
            store.backlogs,
            store.streams.logs,
            disk_id=store.new_id() | 1,
            is_backup=(path / RESTORED_MARK).exists(),
        )
        confirm(_describe(node, plan), f"Make node '{name}' a single broker for good?")
        for backlog in plan.kept_replicas:  # Their leaders may have delivered any message.
            flag_all_as_redelivered(backlog)
            for subqueue in backlog.subqueues.values():
                subqueue.mark_dirty()
        await node.stop_store()
        # After a crash here, the cluster replaces the node's member of etcd.
        if (path / ETCD).exists():
            shutil.rmtree(path / ETCD)
            sync_directory(path)
        values = {
            f"{record_id:x}": None if record is None else encode_record(record)
            for record_id, record in plan.records.items()
        }
        reassign_backlogs(store, plan.new_backlog_ids, values)
        for mark in (RESTORED_MARK, ETCD_SNAPSHOT):
            store.disk.remove(mark)
        kept = sum(outcome.messages for outcome in plan.outcomes)
        node.audit("node.left", {"cluster": node.record.cluster, "messages_kept": kept})
    return [
        f"{path} is now that of a single broker, with {pluralize(kept, 'message')}.",
        "Start it without the settings cluster_seeds and etcd.",
        f"If the cluster still runs, run 'leveretctl forget_cluster_node {name}' there.",
    ]


def _describe(node: StoppedNode, plan: LeavingPlan) -> list[str]:
    own, replicas, others = (
        [outcome for outcome in plan.outcomes if outcome.source == source]
        for source in ("own", "replica", "none")
    )
    lines = [f"Its own queues stay: {_totals(own)}."]
    if replicas:
        lines.append(
            f"Its replicas become queues: {_totals(replicas)}. They lack whatever the cluster has"
            " confirmed since this node lost touch with it."
        )
    lines += [
        f"  The replica of {outcome.description} is stale, since {outcome.staleness}."
        for outcome in replicas
        if outcome.staleness
    ]
    if others:
        lines.append(f"The queues of other nodes come empty, with their bindings: {len(others):,}.")
        lines += [f"  {outcome.description}" for outcome in others[:_NAMES_MAX]]
        lines += [f"  and {len(others) - _NAMES_MAX:,} more"] if len(others) > _NAMES_MAX else []
    parameters = [record for record in node.records if isinstance(record, ParameterRecord)]
    if shovels := sum(record.component == "shovel" for record in parameters):
        lines.append(f"It will run {pluralize(shovels, 'shovel')}, and so will the cluster.")
    return lines


def _totals(outcomes: list[QueueOutcome]) -> str:
    messages = sum(outcome.messages for outcome in outcomes)
    return f"{len(outcomes):,}, with {pluralize(messages, 'message')}"
