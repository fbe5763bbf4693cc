"""What a client that has logged in can ask, and the receipts for it.

A receipt vouches for all that came before it on the connection. So it follows the receipts before
it, and a sync of whatever its own frame or an earlier one has stored.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, final

from librt.strings import BytesWriter
from mypy_extensions import i64

from leveret.broker.client import Client
from leveret.broker.errors import precondition_failed
from leveret.broker.session import Session
from leveret.broker.subscription import ACK, REJECT, REQUEUE
from leveret.message.message import Message
from leveret.runtime.pending import NotYetError, Pending
from leveret.stomp.errors import StompError, quoted
from leveret.stomp.frames import write_receipt
from leveret.stomp.head import Head
from leveret.stomp.outlet import MessageOutlet
from leveret.stomp.queues import Queues
from leveret.stomp.reader import Reader
from leveret.stomp.sender import Sender
from leveret.stomp.subscriptions import Subscriptions
from leveret.stomp.transactions import Transactions
from leveret.wire.connection import WORK_PER_REQUEST
from leveret.wire.input import Input

if TYPE_CHECKING:
    from leveret.stomp.connection import Connection


@final
class Conversation:
    def __init__(self, connection: Connection, client: Client, session_id: bytes) -> None:
        self._connection = connection
        self._version = connection.version
        self._journal = connection.broker.store.journal
        self._router = client.vhost.router
        id_prefix, queues = session_id + b"@@", Queues(client)
        self._session = Session(client, MessageOutlet(connection, id_prefix), 1)
        self.subscriptions = Subscriptions(self._session, queues, self._version, id_prefix)
        self._sender = Sender(client, queues, self.subscriptions)
        self._transactions = Transactions(self._session)
        self._may_have_stored = False  # Since it last asked for a sync.

    def send(self, head: Head, reader: Reader, source: Input) -> None:
        """For each piece of the body."""
        connection, sender = self._connection, self._sender
        if not reader.taken_bytes:
            connection.admit_publish()
        if sender.prepare(head):
            self._may_have_stored = True
            connection.work += WORK_PER_REQUEST
        message = sender.take_piece(head, reader, source)
        if message is None:
            connection.work += WORK_PER_REQUEST
            return
        if sender.transaction_name is not None:
            self._send_in_transaction(sender.transaction_name, message, head.receipt)
        elif head.receipt is not None:
            self._send_with_receipt(message, head.receipt)
        else:
            self._session.publisher.receipt.wants_commit = False
            connection.publish(self._session, message)
            self._may_have_stored = True
        sender.release()

    def request(self, head: Head) -> bool:
        """Any frame but SEND. False if it has more to do, and must be called again."""
        connection, command = self._connection, head.command
        if head.is_ack:
            return self._settle(head, ACK)
        if command == b"NACK":
            return self._settle(head, REQUEUE if head.flag(b"requeue", True) else REJECT)
        connection.work += WORK_PER_REQUEST
        connection.dispatch()
        if command == b"SUBSCRIBE":
            self._subscribe(head)
        elif command == b"UNSUBSCRIBE":
            self._unsubscribe(head)
        elif command == b"BEGIN":
            self._transactions.begin(head)
            self._answer(head)
        elif command == b"COMMIT":
            self._commit(head)
        elif command == b"ABORT":
            self._abort(head)
        elif command == b"DISCONNECT":
            self._disconnect(head)
        elif command in (b"CONNECT", b"STOMP"):
            raise StompError("Illegal command", "This connection has already logged in")
        else:
            raise StompError("Bad command", f"Could not interpret command {quoted(command)}")
        return True

    def release(self) -> None:
        self._sender.release()
        self._transactions.roll_all_back()

    def _send_with_receipt(self, message: Message, receipt_id: bytes) -> None:
        session = self._session
        session.publisher.receipt.wants_commit = True
        outcome = self._connection.publish(session, message)
        session.counts.publish_confirm += 1
        if outcome.refused:
            raise precondition_failed("a queue is full, and has refused this message")
        session.counts.confirm += 1
        if self._may_have_stored:
            self._connection.replies.send(b"", self._sync())
        write_receipt(self._connection.replies.begin(outcome.commit), receipt_id, self._version)

    def _send_in_transaction(self, name: bytes, message: Message, receipt_id: bytes | None) -> None:
        within = self._transactions.find(name)
        within.transaction.add_publish(message, False)
        self._connection.work += 1 + self._router.take_work()
        if receipt_id is not None:
            self._transactions.keep_receipt(within, receipt_id, self._version)

    def _settle(self, head: Head, outcome: i64) -> bool:
        session, subscriptions = self._session, self.subscriptions
        name = head.headers.get(b"transaction")
        # The session settles within whichever transaction it is given.
        session.transaction = None if name is None else self._transactions.find(name).transaction
        is_done = subscriptions.settle(head, outcome)
        session.transaction = None
        self._connection.work += subscriptions.work
        subscriptions.work = 0
        if is_done:
            self._may_have_stored = True
            self._answer(head)
        return is_done

    def _subscribe(self, head: Head) -> None:
        connection = self._connection
        # Its receipt is to come before its first message, and after the earlier receipts.
        if head.receipt is not None and not connection.replies.emptied().done:
            raise NotYetError(connection.replies.emptied())
        self.subscriptions.subscribe(head)
        self._may_have_stored = True
        if head.receipt is not None:
            connection.output.hold_until(self._sync())
            self._answer(head)

    def _unsubscribe(self, head: Head) -> None:
        if self.subscriptions.unsubscribe(head):
            self._may_have_stored = True
            self._answer(head)
        else:
            detail = "UNSUBSCRIBE must refer to an existing subscription."
            about = {} if head.receipt is None else {b"receipt-id": head.receipt}
            self._connection.report(StompError("No subscription found", detail), about)

    def _commit(self, head: Head) -> None:
        connection, name = self._connection, head.required(b"transaction")
        within = self._transactions.find(name)
        transaction = within.transaction
        connection.work += transaction.operations
        committed = transaction.commit()
        self._transactions.remove(name)
        if not transaction.applying.done:
            self._session.transaction = transaction  # So that its end waits for the commit.
            connection.wait_for(transaction.applying)
        connection.replies.send(within.receipts.getvalue(), committed)
        self._answer(head)

    def _abort(self, head: Head) -> None:
        name = head.required(b"transaction")
        transaction = self._transactions.find(name).transaction
        self._transactions.remove(name)
        self._connection.work += transaction.operations
        if transaction.uncommitted()[1]:  # Putting a tag back costs as much as are outstanding.
            self._connection.work += self._session.ledger.count
            self.subscriptions.note_rollback()
        transaction.rollback()
        self._answer(head)

    def _disconnect(self, head: Head) -> None:
        last_words = BytesWriter()
        if head.receipt is not None:
            write_receipt(last_words, head.receipt, self._version)
        self._connection.close_with(last_words.getvalue(), self._sync())

    def _answer(self, head: Head) -> None:
        if head.receipt is not None:
            write_receipt(self._connection.replies.begin(self._sync()), head.receipt, self._version)

    def _sync(self) -> Pending | None:
        if not self._may_have_stored:
            return None
        self._may_have_stored = False
        return self._journal.committed()
