"""Disks that are lost, damaged, full or slow."""

import shutil

from tests.cluster.faults import directories
from tests.cluster.faults.kinds.steps import kill, kill_and_restart, kind, needs, pause_randomly


def _damage(rig, victim, spoil):
    """Damage a node's disk and then kill another node, which leaves one intact replica."""
    groups = rig.cluster.groups()
    if rig.random.random() < 0.5:
        kill(rig, *rig.nodes)  # So that etcd still lists the damaged replicas as in sync.
    else:
        kill(rig, victim)
        rig.expect_service(rig.others(victim))
    if not rig.is_etcd_builtin or any(node.is_running for node in rig.nodes):
        groups = rig.cluster.groups()
    # A busy machine can leave a mirrored queue with only one replica for a moment.
    if all(set(group.in_sync.values()) != {victim.name} for group in groups.values()):
        spoil(victim, rig.random)
    rig.cluster.start(*[node for node in rig.others(victim) if not node.is_running])
    try:
        victim.start()
    except AssertionError:
        directories.repair(victim)
        victim.start()
    rig.before_fault()
    rig.expect_service(rig.others(victim))
    kill_and_restart(rig, rig.random.choice(rig.others(victim)))


def _damage_and_repair(rig, spoil):
    """Make sure that damage which a node has not read yet cannot pile up on all three disks."""
    victim = rig.random.choice(rig.nodes)
    _damage(rig, victim, spoil)
    rig.expect_recovery()
    kill(rig, victim)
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
@needs("builtin")
def damage_etcd(rig):
    _damage(rig, rig.random.choice(rig.nodes), directories.damage_etcd)


@kind
def restore_an_old_disk(rig):
    victim = rig.random.choice(rig.nodes)
    kill(rig, victim)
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
    """Fill a disk, whose alarm blocks all publishers. The outage counts from the end of that."""
    victim = rig.random.choice(rig.nodes)
    rig.before_fault(victim)  # It has no room for a large body on its way to a consumer.
    rig.disks[victim].set("full")
    pause_randomly(rig, rig.lease)
    rig.disks[victim].clear("full")
    rig.before_fault(victim)
    rig.expect_service(rig.nodes)


@kind
def stall_a_disk(rig):
    victim = rig.random.choice(rig.nodes)
    rig.before_fault(victim)
    rig.disks[victim].set("stalled")
    rig.expect_service(rig.others(victim))
    rig.disks[victim].clear("stalled")


@kind
def fail_a_sync(rig):
    victim = rig.leader()
    rig.before_fault(victim)
    rig.disks[victim].set("failing")
    rig.expect_service(rig.others(victim))
    assert victim.wait_for_exit() != 0
    rig.disks[victim].clear("failing")
    victim.start()
