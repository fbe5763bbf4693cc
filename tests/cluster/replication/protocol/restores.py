"""Seeds in which etcd goes back to a snapshot, among the other faults."""

from tests.cluster.replication.protocol.chaos import SECONDS, Chaos


class Restores(Chaos):
    """No disk is lost, since then nothing shows which replicas were in sync."""

    def __init__(self, seed, build=None, trace=None):
        super().__init__(seed, build, trace)
        self._faults = [each for each in self._faults if each not in (Chaos._wipe, Chaos._damage)]
        self._faults.append(Chaos._crash)
        for _ in range(self._rng.choice([1, 1, 2, 4])):
            self.clock.after(self._rng.random() * SECONDS, None, self._restore)

    def restart(self, node, revisions_behind=0):
        """A real node starts from etcd's present, which recovery relies on."""
        super().restart(node)

    def _restore(self):
        """With its nodes running, or stopped and then started one after another."""
        self.log("FAULT", "restore")
        revision = self._rng.randint(0, self.etcd.revision)
        if self._rng.random() < 0.5:
            self._crash_all(None)
        self.restore_snapshot(revision)
