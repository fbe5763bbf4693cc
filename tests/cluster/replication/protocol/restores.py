"""Seeds in which etcd goes back to a snapshot, among the other faults."""

from tests.cluster.replication.protocol.chaos import SECONDS, Chaos


class Restores(Chaos):
    """Adds restores of etcd. No disk is lost, since nothing would show which were in sync."""

    def __init__(self, seed, build=None, trace=None):
        super().__init__(seed, build, trace)
        self._faults = [
            fault for fault in self._faults if fault not in (Chaos._wipe, Chaos._damage)
        ]
        self._faults.append(Chaos._crash)
        for _ in range(self._rng.choice([1, 1, 2, 4])):
            self.clock.after(self._rng.random() * SECONDS, None, self._restore)

    def restart(self, node, revisions_behind=0):
        """Restart at etcd's latest revision, as a real node does. Recovery relies on that."""
        super().restart(node)

    def _restore(self):
        """Restore etcd with the nodes running, or stopped and then started one by one."""
        self.log("FAULT", "restore")
        revision = self._rng.randint(0, self.etcd.revision)
        if self._rng.random() < 0.5:
            self._crash_all(None)
        self.restore_snapshot(revision)
