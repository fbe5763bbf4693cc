"""A channel that receives messages, reports them to the tracker, and acknowledges them."""

import random
from typing import Final

from librt.strings import read_i64_be, write_i64_be
from mypy_extensions import i64, u8

from leveret.client.perf.fast_path import ChannelHandler, OutputBuffer
from leveret.client.perf.topology import Topology, digits
from leveret.client.perf.tracker import MessageTracker
from leveret.client.perf.workload import Workload
from leveret.message.table import MalformedError
from leveret.protocols.amqp091 import methods
from leveret.protocols.amqp091.frames import FRAME_END

_SHUFFLED_MAX: Final = 100
_ACK: Final = methods.Method(60, 80, "qb")
_ACK_TAG_OFFSET: Final = 11
_ASCII_ZERO: Final = 48


class Consumer(ChannelHandler):
    """Consumes or polls its share of the queues. A consumer tag is its queue's number."""

    def __init__(
        self,
        output: OutputBuffer,
        channel: i64,
        workload: Workload,
        tracker: MessageTracker,
        index: int,
    ) -> None:
        super().__init__(output)
        self._channel = channel
        self._tracker = tracker
        self._size: i64 = workload.size
        self._queues = list(workload.queues_of(index, workload.consumers * workload.channels))
        self._queue: i64 = self._queues[0]
        self._index_in_queue: i64 = index // workload.queues
        self._tag: i64 = 0
        self._is_redelivered = False
        self._uses_get: bool = workload.get
        self._gets: list[bytes] = []
        self._gets_sent: i64 = 0
        self._ack_start = _ACK.frame(channel, 0, False)[:_ACK_TAG_OFFSET]
        self._acks_every: i64 = workload.ack if isinstance(workload.ack, int) else 0
        self._unacked: i64 = 0
        self._last_complete_tag: i64 = 0
        self._held_tags: list[int] = []
        self._shuffle: list[int] = []
        if workload.ack == "shuffled":
            count = min(workload.prefetch or _SHUFFLED_MAX, _SHUFFLED_MAX)
            self._shuffle = random.Random(index).sample(range(count), count)

    def start(self, topology: Topology) -> int:
        """Subscribe or begin polling, and return how many `consume-ok` replies to expect."""
        is_auto = not self._acks_every and not self._shuffle
        for queue in self._queues:
            tag = digits(queue)
            name = topology.queue_name(tag)
            if self._uses_get:
                self._gets.append(methods.BASIC_GET.frame(self._channel, name, is_auto))
            else:
                flags = False, is_auto, False, False
                frame = methods.BASIC_CONSUME.frame(self._channel, name, tag, *flags, b"")
                self.output.writer().write(frame)
        if self._uses_get:
            self._get()
        return 0 if self._uses_get else len(self._queues)

    def on_method(self, method_id: i64, data: bytes, at: i64, now_ns: i64) -> bool:
        if method_id == methods.DELIVER_ID:
            tag_at: i64 = at + 1 + data[at]
            if len(self._queues) > 1:
                self._queue = 0
                for digit_at in range(at + 1, tag_at):
                    self._queue = 10 * self._queue + data[digit_at] - _ASCII_ZERO
                if not self._queues[0] <= self._queue <= self._queues[-1]:
                    raise MalformedError
            at = tag_at
        elif method_id == methods.BASIC_GET_EMPTY.id:
            self._get()
            return True
        elif method_id != methods.GET_OK_ID:
            return False
        self._tag = read_i64_be(data, at)
        self._is_redelivered = data[at + 8] & 1 == 1
        return True

    def on_message(self, now_ns: i64) -> None:
        tracker = self._tracker
        if self.body_bytes != self._size or not 0 <= self.sent_ns <= now_ns:
            self.message_id = -1
        if tracker.record_delivery(
            self.message_id, self._queue, self._index_in_queue, self._is_redelivered
        ):
            tracker.latency_ns.record(now_ns - self.sent_ns, 1)
        if self._acks_every:
            self._unacked += 1
            self._last_complete_tag = self._tag
            if self._unacked == self._acks_every:
                self.ack_all()
        elif self._shuffle:
            self._held_tags.append(self._tag)
            if len(self._held_tags) == len(self._shuffle):
                self.ack_all()
        if self._uses_get:
            self._get()

    def ack_all(self) -> None:
        """Acknowledge every delivery whose ack has been held back."""
        if self._unacked:
            self._ack(self._last_complete_tag, self._unacked > 1)
            self._unacked = 0
        elif self._held_tags:
            for position in self._shuffle:
                if position < len(self._held_tags):
                    self._ack(self._held_tags[position], False)
            self._held_tags.clear()

    def _ack(self, tag: i64, is_multiple: bool) -> None:
        out = self.output.writer()
        out.write(self._ack_start)
        write_i64_be(out, tag)
        out.append(u8(1) if is_multiple else u8(0))
        out.append(u8(FRAME_END))

    def _get(self) -> None:
        position = self._gets_sent % len(self._gets)
        self._gets_sent += 1
        self._queue = self._queues[position]
        self.output.writer().write(self._gets[position])
