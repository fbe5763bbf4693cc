"""A model of one key in etcd, with watches that lag and writes whose outcome is unknown."""


class Etcd:
    """Holds every revision of the queue's group, and shows them to each process in order."""

    def __init__(self, world, group):
        self._world = world
        self._clock = world.clock
        self.history = [group]  # By revision.
        self.group = group
        self.compacted = 0  # No watch shows an earlier revision.
        self.timeouts = 0.0  # The share of writes that time out. Half of them land later.
        self.unwatched = set()  # Nodes whose watch is stuck.
        self.unreachable = set()  # Nodes whose writes are lost.

    @property
    def revision(self):
        return len(self.history) - 1

    def propose(self, process, group, revision, ended):
        clock = self._clock
        if process.node in self.unreachable:
            clock.after(0.2, process, ended)
        elif clock.random() < self.timeouts:
            self._world.reached["a timed-out write"] += 1
            clock.after(0.1, process, ended)
            if clock.random() < 0.5:
                clock.after(clock.random(), None, self._swap, group, revision)
        else:
            delay = clock.delay(0.004)
            clock.after(delay, None, self._swap, group, revision)
            clock.after(delay + clock.delay(0.001), process, ended)

    def put(self, group):
        self.history.append(group)
        self.group = group
        self._world.log("etcd", self.revision, group)
        for process in self._world.processes.values():
            self.notify(process)

    def restore(self, revision):
        """Go back to a revision, already reset for recovery: no node acts on it before that."""
        self.compacted = self.revision + 1
        self.put(self.history[revision].reset_for_recovery())

    def notify(self, process):
        self._clock.after(self._clock.delay(0.002), process, self._show, process)

    def _swap(self, group, revision):
        if revision == self.revision:
            old = self.group
            self.put(group)
            self._world.oracle.on_swap(old, group)
            self._world.on_swap(old, group)

    def _show(self, process):
        if process.revision < self.revision and process.node not in self.unwatched:
            is_reload = self._clock.random() < 0.1
            revision = self.revision if is_reload else max(process.revision + 1, self.compacted)
            process.on_group(self.history[revision], revision)
            if revision < self.revision:
                self.notify(process)
