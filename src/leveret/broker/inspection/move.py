"""Moving messages from one queue to another, or back to where they died.

Each message is enqueued and settled within one journal batch, so no crash loses or doubles it.
"""

from leveret.broker import delivery, intake
from leveret.broker.access.permissions import WRITE
from leveret.broker.client import Client
from leveret.broker.errors import RefusalError, precondition_failed
from leveret.broker.features.origins import PARKED_AT
from leveret.broker.queue import Queue
from leveret.broker.receipt import Receipt
from leveret.broker.topology import readable_queue
from leveret.message.headers import last_death, without_headers
from leveret.message.message import Message
from leveret.runtime.pending import NotYetError, Pending
from leveret.runtime.scheduler import Procedure
from leveret.storage.entry import Entry

SKIPPED_MAX = 100_000

_PER_TURN = 256
_PARKING_HEADERS = ["x-parked-reason", PARKED_AT]


class Move:
    """Moves up to `count` of the messages that are ready now, from the head.

    With no `destination`, each goes to the queue in its newest `x-death`. With `origin`, only
    those that died in that queue move. Those that cannot move keep their place.

    Once `done` is, all is durable. `problem` says why it ended early, if it did.
    """

    def __init__(
        self,
        client: Client,
        source: str,
        destination: str | None,
        count: int | None = None,
        origin: str | None = None,
    ) -> None:
        self._client = client
        self._source = readable_queue(client, source)
        self._source.require_undamaged()
        # The right that a publish straight to a queue needs.
        client.require(WRITE, "exchange", "")
        self._destination = None if destination is None else client.vhost.queue(destination, client)
        self._origin = origin
        self._skipped: list[Entry] = []
        self.moved = 0
        self.skipped = 0
        self.problem: RefusalError | None = None
        wanted = self._source.ready() if count is None else count
        self._ended = Pending()
        self._source.borrowers.append(self._ended)
        self.done = client.vhost.broker.scheduler.spawn(self._run(wanted))

    def _run(self, wanted: int) -> Procedure:
        broker, source = self._client.vhost.broker, self._source
        looks = source.ready()
        receipt = Receipt(True)
        while looks and self.moved < wanted and not source.deleted and not broker.stopping:
            try:
                if not self._step(receipt):
                    break
            except NotYetError as delay:
                yield delay.pending
                continue
            except RefusalError as refusal:
                self.problem = refusal
                break
            looks -= 1
            if receipt.pause is not None or looks % _PER_TURN == 0:
                yield receipt.pause
        for number, entry in enumerate(self._skipped, 1):
            source.put_back(entry)
            if number % (16 * _PER_TURN) == 0:
                yield None
        source.borrowers.remove(self._ended)
        self._ended.resolve()
        yield broker.store.journal.committed()

    def _step(self, receipt: Receipt) -> bool:
        """False if the source has run empty."""
        gate = self._client.vhost.broker.gate
        if gate.alarm is not None:
            raise precondition_failed(f"the broker is {gate.alarm}")
        if gate.is_closed():
            raise NotYetError(gate.changed())
        if self.skipped >= SKIPPED_MAX:
            raise precondition_failed(f"{SKIPPED_MAX} messages could not be moved")
        readable_queue(self._client, self._source.name)  # The right may have been withdrawn.
        entry = delivery.take(self._source)
        if entry is None:
            return False
        assert entry.message is not None
        receipt.reset(1)
        target, message = self._target_of(entry.message)
        if target is None:
            entry.lane.lighten(entry)
            self._skipped.append(entry)
            self.skipped += 1
        elif target is not self._source and intake.is_full_for(target, message.size()):
            self._skipped.append(entry)
            raise precondition_failed(f"{target.description()} is full")
        else:
            intake.enqueue(target, message, receipt)
            self._source.settle(entry)
            self.moved += 1
        return True

    def _target_of(self, message: Message) -> tuple[Queue | None, Message]:
        died_in, address = last_death(message)
        target = self._destination
        if target is None and died_in is not None:
            target = self._client.vhost.queues.get(died_in)
            message = message.amended(address, message.properties)
        is_wanted = self._origin is None or died_in == self._origin
        if target is None or target.deleted or not is_wanted:
            return None, message
        return target, without_headers(message, _PARKING_HEADERS)
