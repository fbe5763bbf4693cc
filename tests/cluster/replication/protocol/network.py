"""Model links. Each keeps its order until it is reset, which its ends notice at different times."""

from collections import deque


class Pipe:
    """One direction of a connection."""

    def __init__(self, network, sender, receiver):
        self._network = network
        self._clock = network.clock
        self.sender, self.receiver = sender, receiver
        self.route = sender.node, receiver.node
        self.is_reset = False
        self.is_held = False  # A held pipe's messages arrive late, even after a reset.
        self._has_lost = False
        self._messages = deque()
        self._due = 0

    def send(self, message):
        if not self.is_reset:
            self._messages.append(message)
            self._clock.after(self._clock.delay(0.0005), self.receiver, self._arrive)

    def release(self):
        self.is_held = False
        due, self._due = self._due, 0
        for _ in range(due):
            self._clock.after(self._clock.delay(0.0005), self.receiver, self._arrive)

    def _arrive(self):
        network = self._network
        if self.is_held or self.route in network.blocked:
            self._due += 1
            network.stalled[self] = None
            return
        message = self._messages.popleft()
        if self.is_reset and (self._has_lost or self._clock.random() < network.loss):
            self._has_lost = True
        else:
            self.receiver.receive(self.route[0], message)


class Network:
    """The connections between all processes, and the partitions that block them."""

    def __init__(self, world, silence):
        self._world = world
        self.clock = world.clock
        self.silence = silence  # How many seconds a link lasts without an answer.
        self.loss = 0.3  # The chance that a reset loses a message in flight, and all after it.
        self.blocked = set()
        self.stalled = {}
        self.pipes = {}  # By route.

    def connect(self, a, b):
        processes = self._world.processes
        if (a, b) in self.pipes or not self._can_talk(a, b):
            return
        for here, there in (a, b), (b, a):
            pipe = self.pipes[here, there] = Pipe(self, processes[here], processes[there])
            self.clock.after(self.clock.delay(0.001), pipe.sender, pipe.sender.on_connected, pipe)

    def connect_soon(self, a):
        for b in self._world.names:
            if b != a:
                self._dial(a, b)

    def reset(self, a, b):
        if (a, b) in self.pipes:
            for pipe in self.pipes.pop((a, b)), self.pipes.pop((b, a)):
                pipe.is_reset = True
                self.clock.after(self.clock.delay(0.003), pipe.sender, pipe.sender.on_reset, pipe)
            self._dial(a, b)

    def fall_silent(self, a, b):
        self.clock.after(self.silence, None, self._time_out, a, b)

    def block(self, a, b):
        """Stop the messages from `a` to `b`, but not those in the other direction."""
        self.blocked.add((a, b))
        self.fall_silent(a, b)

    def unblock(self, a, b):
        self.blocked.discard((a, b))
        for pipe in [pipe for pipe in self.stalled if pipe.route == (a, b) and not pipe.is_held]:
            del self.stalled[pipe]
            pipe.release()
        self._dial(a, b)

    def _dial(self, a, b):
        self.clock.after(min(self.clock.delay(0.02), 0.5), None, self.connect, a, b)

    def _can_talk(self, a, b):
        processes = self._world.processes
        is_blocked = (a, b) in self.blocked or (b, a) in self.blocked
        return processes[a].is_running and processes[b].is_running and not is_blocked

    def _time_out(self, a, b):
        if not self._can_talk(a, b):
            self.reset(a, b)
