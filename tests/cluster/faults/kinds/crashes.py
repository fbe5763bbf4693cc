"""Processes that die, freeze or stop."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

from pika.exceptions import AMQPError

from tests.cluster.faults import directories
from tests.cluster.faults.kinds.steps import kill, kill_and_restart, kind, pause_randomly
from tests.management.client import Api
from tests.support.messaging import QUORUM, Inbox, drain, numbered, publish

_serials = count()


def _freeze_and_thaw(rig, victim):
    rig.before_fault(victim)
    victim.freeze()
    rig.expect_service(rig.others(victim))
    victim.thaw()


@kind
def kill_leader(rig):
    kill_and_restart(rig, rig.leader())


@kind
def kill_follower(rig):
    """Kill a node. Like every node, it also has publishers and consumers."""
    kill_and_restart(rig, rig.follower())


@kind
def freeze_leader(rig):
    """Freeze a leader, and thaw it after its successor has served."""
    _freeze_and_thaw(rig, rig.leader())


@kind
def freeze_follower(rig):
    _freeze_and_thaw(rig, rig.follower())


@kind
def freeze_briefly(rig):
    """Freeze a leader, and thaw it at a random point of the failover."""
    victim = rig.leader()
    rig.before_fault(victim)
    victim.freeze()
    pause_randomly(rig, rig.lease / 2)
    victim.thaw()
    rig.expect_service(rig.others(victim))


@kind
def kill_everything(rig):
    members = rig.cluster.etcd.members
    kill(rig, *rig.nodes)
    for member in members:
        member.stop()
    rig.cluster.start_etcd(*members)
    rig.cluster.start(*rig.nodes)
    rig.expect_service(rig.nodes)


@kind
def kill_two_leaders(rig):
    """Kill a leader, and then its successor as that takes over."""
    first = rig.leader()
    second = rig.random.choice(rig.others(first))
    kill(rig, first)
    pause_randomly(rig, 0.1)
    if rig.is_etcd_builtin:  # It loses its quorum too, so the third node may pause.
        rig.before_fault(*rig.nodes)
    kill(rig, second)
    rig.cluster.start(first, second)
    rig.expect_service(rig.nodes)


@kind
def stop_leader(rig):
    """Stop a node cleanly, so that it hands its queues over first."""
    victim = rig.leader()
    rig.expect_no_nacks(victim.stop, rig.others(victim))
    victim.start()


@kind
def drain_and_rebalance(rig):
    node = rig.leader()

    def hand_over():
        api = Api(node.http_url)
        assert not any(kept["is_replicated"] for kept in api.post(f"nodes/{node.name}/drain"))
        api.post(f"nodes/{node.name}/revive")
        api.post("rebalance/queues")

    rig.expect_no_nacks(hand_over, rig.nodes)


# Crashes in the middle of a change


@kind
def crash_in_declare(rig):
    node, victim = rig.random.choice(rig.nodes), rig.random.choice(rig.nodes)
    names, confirmed = [f"new-{next(_serials)}" for _ in range(5)], []

    def declare():
        with suppress(AMQPError), node.connect() as connection:
            channel = connection.channel()
            channel.confirm_delivery()
            for name in names:
                channel.queue_declare(name, durable=True, arguments=QUORUM)
                publish(channel, name, b"first")
                confirmed.append(name)

    with ThreadPoolExecutor() as threads:
        declaring = threads.submit(declare)
        pause_randomly(rig, 0.15)
        kill_and_restart(rig, victim)
        declaring.result()
    rig.expect_recovery()
    with node.connect() as connection:
        channel = connection.channel()
        for name in names:
            channel.queue_declare(name, durable=True, arguments=QUORUM)
        rig.expect_in_sync(names)
        for name in names:
            assert b"first" in drain(channel, name) or name not in confirmed, f"{name} is empty"
            channel.queue_delete(name)


@kind
def crash_in_conversion(rig):
    """Crash while a policy mirrors a queue. Its messages must then outlive their first node."""
    owner, name, bodies = rig.random.choice(rig.nodes), f"late-{next(_serials)}-", numbered(500)
    victim, survivor = rig.random.choice([owner, owner, *rig.nodes]), rig.others(owner)[0]
    with owner.connect() as connection:
        channel = connection.channel()
        channel.queue_declare(name, durable=True)
        channel.tx_select()
        publish(channel, name, *bodies, delivery_mode=2)
        channel.tx_commit()
    with ThreadPoolExecutor() as threads:
        threads.submit(rig.mirror, rig.others(victim)[0], name)  # It may fail.
        pause_randomly(rig, 0.08)
        kill_and_restart(rig, victim)
    rig.mirror(survivor, name)
    rig.expect_in_sync([name])
    rig.expect_recovery()
    kill(rig, owner)
    rig.expect_service(rig.others(owner))
    with survivor.connect() as connection:
        inbox = Inbox(connection.channel(), name, auto_ack=True)
        assert inbox.wait_for_bodies(len(bodies)) == bodies
        assert inbox.channel.queue_delete(name).method.message_count == 0
    owner.start()


@kind
def crash_in_catch_up(rig):
    newcomer = rig.random.choice(rig.nodes)
    kill(rig, newcomer)
    rig.expect_service(rig.others(newcomer))
    directories.wipe(newcomer)
    newcomer.start()
    pause_randomly(rig, 0.1)
    kill_and_restart(rig, rig.random.choice(rig.nodes))
