"""TCP between the simulated machines, with latency, flow control, partitions and firewalls.

A connection never loses or reorders bytes. Across a partition they wait, as TCP retransmits them.
"""

import asyncio
from itertools import count

LATENCY_MAX = 0.003

_KERNEL_BUFFER_BYTES = 256 << 10
_SYN_RETRY_SECONDS = 1.0
_END = object()  # Follows the last bytes of a connection.


class Machine:
    """A host on the network. It outlives the processes that run on it."""

    def __init__(self, name, address):
        self.name = name
        self.address = address
        self.has_power = True
        self.loop = None  # Of the running process.
        self.accept = None  # While the process listens, this is given each new socket.
        self.sockets = {}

    def end_process(self):
        """Close the process's sockets. Without power, their peers are not told."""
        self.loop = self.accept = None
        for socket in list(self.sockets):
            socket.abort()


class Network:
    """The machines, and which of them can reach which. `on_close` is told of each closed socket."""

    def __init__(self, clock, random, on_close):
        self.clock = clock
        self.random = random
        self.on_close = on_close
        self._machines = {}  # By address.
        self._latency_max = random.choice([0.0003, 0.001, LATENCY_MAX])
        self._cuts = []  # Pairs of names. Packets from the first to the second are dropped.
        self._firewalls = []  # Pairs of names. Connections between the two are reset.
        self._stalled = []  # Callbacks that try again to send.
        self._ports = count(40_000)

    def add_machine(self, name):
        machine = Machine(name, f"127.0.0.{len(self._machines) + 1}")
        self._machines[machine.address] = machine
        return machine

    def latency(self):
        return self._latency_max * (0.1 + 0.9 * self.random.random())

    def carries(self, source, target):
        """Return whether a packet gets from one machine to the other."""
        return target.has_power and (source.name, target.name) not in self._cuts

    def resets(self, source, target):
        """Return whether a firewall resets connections between the two machines."""
        pair = source.name, target.name
        return pair in self._firewalls or pair[::-1] in self._firewalls

    def cut(self, pairs):
        self._cuts += pairs

    def mend(self, pairs):
        for pair in pairs:
            self._cuts.remove(pair)
        self.retransmit()

    def raise_firewall(self, pairs):
        self._firewalls += pairs
        for machine in self._machines.values():
            for socket in list(machine.sockets):
                if self.resets(machine, socket.peer.machine):
                    self.clock.call_later(self.latency(), socket.receive, [_END])

    def lower_firewall(self, pairs):
        for pair in pairs:
            self._firewalls.remove(pair)

    def when_mended(self, callback):
        """Call back once something on the network has been mended."""
        self._stalled.append(callback)

    def retransmit(self):
        stalled, self._stalled = self._stalled, []
        for callback in stalled:
            self.clock.call_later(self.random.uniform(0, 0.05), callback)

    async def connect(self, source, address, port):
        """Return a connected socket, or raise ConnectionRefusedError. The caller times out."""
        target = self._machines[address]
        await asyncio.sleep(self.latency())
        while not (self.carries(source, target) and self.carries(target, source)):
            await asyncio.sleep(_SYN_RETRY_SECONDS)
        if target.accept is None or self.resets(source, target):
            raise ConnectionRefusedError
        near, far = Socket(self, source, next(self._ports)), Socket(self, target, port)
        near.peer, far.peer = far, near
        self.clock.call_later(0, target.loop.post, target.accept, far)
        return near


class Socket(asyncio.Transport):
    """One end of a connection between two nodes."""

    def __init__(self, network, machine, port):
        self.machine = machine
        self.port = port
        self.peer = None
        self.is_stalled = False
        self._network = network
        self._loop = machine.loop
        self._protocol = None
        self._in_flight = []
        self._received = []
        self._unread_bytes = 0  # Written here, and not yet read by the peer's process.
        self._is_reading = True
        self._is_full = False
        self._is_closed = False
        machine.sockets[self] = None

    def attach(self, protocol):
        self._protocol = protocol
        protocol.connection_made(self)
        self._loop.call_soon(self._read)

    def receive(self, chunks):
        if not self._is_closed:
            self._received += chunks
            self._loop.post(self._read)
        elif chunks[-1] is not _END:
            self._send(_END)  # A machine that has lost power resets what it does not know.

    # For the protocol

    def get_extra_info(self, name, default=None):
        end = {"sockname": self, "peername": self.peer}.get(name)
        return default if end is None else (end.machine.address, end.port)

    def write(self, data):
        if self._is_closed:
            return
        self._unread_bytes += len(data)
        self._send(bytes(data))
        if self._unread_bytes > _KERNEL_BUFFER_BYTES and not self._is_full:
            self._is_full = True
            self._protocol.pause_writing()

    def get_write_buffer_size(self):
        return max(self._unread_bytes - _KERNEL_BUFFER_BYTES, int(self._is_full))

    def set_write_buffer_limits(self, high=None, low=None):
        """Writing pauses as soon as the kernel's buffer is full, which is what Leveret asks for."""

    def pause_reading(self):
        self._is_reading = False

    def resume_reading(self):
        self._is_reading = True
        if self._received:
            self._loop.call_soon(self._read)

    def is_closing(self):
        return self._is_closed

    def close(self):
        if self._is_closed:
            return
        self._is_closed = True
        del self.machine.sockets[self]
        if self.machine.has_power:
            self._send(_END)
        self._network.on_close()
        if self._protocol is not None:
            self._loop.call_soon(self._protocol.connection_lost, None)

    def abort(self):
        """Close, and perhaps lose the last bytes that were written."""
        if not self._is_closed and self._network.random.random() < 0.5:
            self._in_flight[:] = [b""] * bool(self._in_flight)
        self.close()

    def _send(self, chunk):
        if not self._in_flight:
            self._network.clock.call_later(self._network.latency(), self._arrive)
        self._in_flight.append(chunk)

    def _arrive(self):
        network, peer = self._network, self.peer
        if self.is_stalled or not network.carries(self.machine, peer.machine):
            network.when_mended(self._arrive)
            return
        chunks, self._in_flight = self._in_flight, []
        peer.receive([_END] if network.resets(self.machine, peer.machine) else chunks)

    def _read(self):
        chunks = self._received
        if not chunks or not self._is_reading or self._is_closed or self._protocol is None:
            return
        end = chunks.index(_END) if _END in chunks else len(chunks)
        data, self._received = b"".join(chunks[:end]), chunks[end:]
        if not data:
            if self._received:
                self.close()
            return
        self.peer._on_read(len(data))
        self._protocol.data_received(data)
        if self._received:
            self._loop.call_soon(self._read)

    def _on_read(self, size):
        self._unread_bytes -= size
        if self._is_full and self._unread_bytes <= _KERNEL_BUFFER_BYTES:
            self._network.clock.call_later(self._network.latency(), self._loop.post, self._resume)

    def _resume(self):
        if self._is_full and self._unread_bytes <= _KERNEL_BUFFER_BYTES and not self._is_closed:
            self._is_full = False
            self._protocol.resume_writing()
