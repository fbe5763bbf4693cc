"""The faults. Each begins with a sound cluster, and undoes what it did before it returns."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

from pika.exceptions import AMQPError

from tests.faults import directories
from tests.faults.rig import expect
from tests.management.client import Api
from tests.support.messaging import QUORUM, Inbox, drain, numbered, publish

KINDS = {}

_serials = count()


def kind(fault):
    KINDS[fault.__name__.replace("_", "-")] = fault
    return fault


def _kill(rig, *victims):
    rig.strike(*victims)
    for victim in victims:
        victim.kill()


def _kill_and_restart(rig, victim):
    _kill(rig, victim)
    rig.expect_service(rig.others(victim))
    victim.start()


def _freeze_and_thaw(rig, victim):
    rig.strike(victim)
    victim.freeze()
    rig.expect_service(rig.others(victim))
    victim.thaw()


def _dally(rig, seconds):
    time.sleep(rig.random.uniform(0, seconds))


# Processes


@kind
def kill_leader(rig):
    _kill_and_restart(rig, rig.leader())


@kind
def kill_follower(rig):
    """Like every node, it is also the ingress of publishers and consumers."""
    _kill_and_restart(rig, rig.follower())


@kind
def freeze_leader(rig):
    """It thaws after its successor has served."""
    _freeze_and_thaw(rig, rig.leader())


@kind
def freeze_follower(rig):
    _freeze_and_thaw(rig, rig.follower())


@kind
def freeze_briefly(rig):
    """It thaws at any point of its replacement."""
    victim = rig.leader()
    rig.strike(victim)
    victim.freeze()
    _dally(rig, rig.lease / 2)
    victim.thaw()
    rig.expect_service(rig.others(victim))


@kind
def kill_everything(rig):
    members = rig.cluster.etcd.members
    _kill(rig, *rig.nodes)
    for member in members:
        member.stop()
    rig.cluster.start_etcd(*members)
    rig.cluster.start(*rig.nodes)
    rig.expect_service(rig.nodes)


@kind
def kill_two_leaders(rig):
    """The second dies as it takes over."""
    first = rig.leader()
    second = rig.random.choice(rig.others(first))
    _kill(rig, first)
    _dally(rig, 0.1)
    _kill(rig, second)
    rig.cluster.start(first, second)
    rig.expect_service(rig.nodes)


@kind
def stop_leader(rig):
    """It hands its queues over first."""
    victim = rig.leader()
    rig.expect_smoothness(victim.stop, rig.others(victim))
    victim.start()


@kind
def drain_and_rebalance(rig):
    node = rig.leader()

    def hand_over():
        api = Api(node.http_url)
        assert api.post(f"nodes/{node.name}/drain") == []
        api.post(f"nodes/{node.name}/revive")
        api.post("rebalance/queues")

    rig.expect_smoothness(hand_over, rig.nodes)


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
        _dally(rig, 0.15)
        _kill_and_restart(rig, victim)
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
    """A policy mirrors a queue that has messages. In the end, they must outlive their home."""
    home, name, bodies = rig.random.choice(rig.nodes), f"late-{next(_serials)}-", numbered(500)
    victim, survivor = rig.random.choice([home, home, *rig.nodes]), rig.others(home)[0]
    with home.connect() as connection:
        channel = connection.channel()
        channel.queue_declare(name, durable=True)
        channel.tx_select()
        publish(channel, name, *bodies, delivery_mode=2)
        channel.tx_commit()
    with ThreadPoolExecutor() as threads:
        threads.submit(rig.mirror, rig.others(victim)[0], name)  # It may fail.
        _dally(rig, 0.08)
        _kill_and_restart(rig, victim)
    rig.mirror(survivor, name)
    rig.expect_in_sync([name])
    rig.expect_recovery()
    _kill(rig, home)
    rig.expect_service(rig.others(home))
    with survivor.connect() as connection:
        inbox = Inbox(connection.channel(), name, auto_ack=True)
        assert inbox.wait_for_bodies(len(bodies)) == bodies
        assert inbox.channel.queue_delete(name).method.message_count == 0
    home.start()


@kind
def crash_in_catch_up(rig):
    newcomer = rig.random.choice(rig.nodes)
    _kill(rig, newcomer)
    rig.expect_service(rig.others(newcomer))
    directories.wipe(newcomer)
    newcomer.start()
    _dally(rig, 0.1)
    _kill_and_restart(rig, rig.random.choice(rig.nodes))


# The network


def _partition(rig, victim, cut, served):
    rig.strike(victim)
    cut()
    rig.expect_service(served)
    rig.cluster.heal()


@kind
def isolate_leader(rig):
    victim = rig.leader()
    _partition(rig, victim, lambda: rig.cluster.isolate(victim), rig.others(victim))


@kind
def cut_leader_from_peers(rig):
    """It still has etcd."""
    victim = rig.leader()
    others = rig.others(victim)
    _partition(rig, victim, lambda: rig.cluster.cut([victim], others), others)


@kind
def cut_one_way(rig):
    victim = rig.random.choice(rig.nodes)
    sides = rig.random.sample([[victim], rig.others(victim)], 2)
    _partition(rig, victim, lambda: rig.cluster.cut(*sides, False), rig.others(victim))


@kind
def cut_one_link(rig):
    """The third node reaches every leader."""
    first, second, third = rig.random.sample(rig.nodes, 3)
    rig.strike()
    rig.cluster.cut([first], [second])
    rig.expect_service([third])
    _dally(rig, rig.lease / 2)
    rig.cluster.heal()


@kind
def reset_connections(rig):
    rig.strike()
    rig.cluster.network.reset()
    rig.expect_service(rig.nodes)


# etcd


@kind
def cut_leader_from_etcd(rig):
    """Until it has lost its queues, and with a compaction that its watch then trips over."""
    victim, cluster = rig.leader(), rig.cluster
    rig.strike(victim)
    cluster.cut([victim], [cluster.etcd])
    rig.expect_service(rig.nodes)
    expect(
        "the node kept its queues",
        lambda: [name for name, group in cluster.groups().items() if group.leader == victim.name],
        0.1,
    )
    rig.strike(victim)
    rig.expect_service(rig.others(victim))
    cluster.etcd.compact()
    cluster.network.reset()
    cluster.heal()


@kind
def delay_a_swap(rig):
    """A leader's proposals reach etcd after it has given up on them, and its follower is back."""
    leader, cluster = rig.leader(), rig.cluster
    follower = rig.random.choice(rig.others(leader))
    rig.strike(leader, follower)
    cluster.cut([leader], [cluster.etcd], both_ways=False)
    cluster.cut([leader], [follower])
    time.sleep(0.3 * rig.lease)
    cluster.network.unblock([(leader.name, follower.name), (follower.name, leader.name)])
    time.sleep(max(0.4 * rig.lease, 2))
    cluster.network.heal(hides_closes=True)
    rig.strike()
    rig.expect_service(rig.others(leader, follower))
    cluster.heal()
    cluster.network.reset()  # Or those whose close was hidden would stay for ever.


@kind
def stop_etcd(rig):
    members = rig.cluster.etcd.members
    rig.strike()
    for member in members:
        member.stop()
    rig.expect_service(rig.nodes)
    _dally(rig, 1.5 * rig.lease)
    rig.cluster.start_etcd(*members)


@kind
def kill_etcd_member_and_leader(rig):
    victim, member = rig.leader(), rig.random.choice(rig.cluster.etcd.members)
    member.stop()
    _kill(rig, victim)
    rig.expect_service(rig.others(victim))
    member.start()
    victim.start()


# Disks


def _damage(rig, victim, spoil):
    """Then another node is killed, which leaves one sound copy."""
    if rig.random.random() < 0.5:
        _kill(rig, *rig.nodes)  # So that etcd still lists the damaged copies as in sync.
    else:
        _kill(rig, victim)
        rig.expect_service(rig.others(victim))
    # A busy machine can leave a mirrored queue with one copy for a moment, which is all it has.
    if all(set(group.in_sync.values()) != {victim.name} for group in rig.cluster.groups().values()):
        spoil(victim, rig.random)
    rig.cluster.start(*[node for node in rig.others(victim) if not node.is_running])
    try:
        victim.start()
    except AssertionError:
        directories.repair(victim)
        victim.start()
    rig.strike()
    rig.expect_service(rig.others(victim))
    _kill_and_restart(rig, rig.random.choice(rig.others(victim)))


def _damage_and_repair(rig, spoil):
    """What a node has not read yet must not pile up on all three disks."""
    victim = rig.random.choice(rig.nodes)
    _damage(rig, victim, spoil)
    rig.expect_recovery()
    _kill(rig, victim)
    directories.repair(victim)
    victim.start()


@kind
def wipe_a_disk(rig):
    _damage(rig, rig.random.choice(rig.nodes), directories.wipe)


@kind
def truncate_a_file(rig):
    _damage_and_repair(rig, directories.truncate)


@kind
def flip_a_bit(rig):
    _damage_and_repair(rig, directories.flip_a_bit)


@kind
def restore_an_old_disk(rig):
    victim = rig.random.choice(rig.nodes)
    _kill(rig, victim)
    backup = directories.copy_of(victim, rig.cluster.folder)
    victim.start()
    rig.expect_recovery()

    def restore(node, _random):
        directories.wipe(node)
        backup.rename(node.data_dir)

    _damage(rig, victim, restore)
    shutil.rmtree(backup, ignore_errors=True)


@kind
def fill_a_disk(rig):
    """Its alarm blocks every publisher. The outage counts from when there is room again."""
    disk = rig.disks[rig.random.choice(rig.nodes)]
    rig.strike()
    disk.set("full")
    _dally(rig, rig.lease)
    disk.clear("full")
    rig.strike()
    rig.expect_service(rig.nodes)


@kind
def stall_a_disk(rig):
    victim = rig.random.choice(rig.nodes)
    rig.strike(victim)
    rig.disks[victim].set("stalled")
    rig.expect_service(rig.others(victim))
    rig.disks[victim].clear("stalled")


@kind
def fail_a_sync(rig):
    victim = rig.leader()
    rig.strike(victim)
    rig.disks[victim].set("failing")
    rig.expect_service(rig.others(victim))
    assert victim.wait_for_exit() != 0
    rig.disks[victim].clear("failing")
    victim.start()
