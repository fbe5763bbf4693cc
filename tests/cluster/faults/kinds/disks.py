"""Disks that are lost, damaged, full or slow."""

import shutil

from tests.cluster.faults import directories
from tests.cluster.faults.kinds.steps import dally, kill, kill_and_restart, kind


def _damage(rig, victim, spoil):
    """Then another node is killed, which leaves one sound copy."""
    if rig.random.random() < 0.5:
        kill(rig, *rig.nodes)  # So that etcd still lists the damaged copies as in sync.
    else:
        kill(rig, victim)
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
    kill_and_restart(rig, rig.random.choice(rig.others(victim)))


def _damage_and_repair(rig, spoil):
    """What a node has not read yet must not pile up on all three disks."""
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
    """Its alarm blocks every publisher. The outage counts from when there is room again."""
    disk = rig.disks[rig.random.choice(rig.nodes)]
    rig.strike()
    disk.set("full")
    dally(rig, rig.lease)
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
