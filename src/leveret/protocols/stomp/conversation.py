"""What a client that has logged in can ask."""

from __future__ import annotations

from typing import TYPE_CHECKING, final

from librt.strings import BytesWriter
from mypy_extensions import i64

from leveret.broker.errors import precondition_failed
from leveret.broker.session.client import Client
from leveret.broker.session.session import Session
from leveret.broker.session.subscription import ACK, REJECT, REQUEUE, Subscription
from leveret.message.message import Message
from leveret.protocols.common.connection import WORK_PER_REQUEST
from leveret.protocols.common.input_buffer import InputBuffer
from leveret.protocols.stomp.errors import StompError, quoted
from leveret.protocols.stomp.frames import write_receipt
from leveret.protocols.stomp.head import Head
from leveret.protocols.stomp.outlet import StompOutlet
from leveret.protocols.stomp.publishing import Publishing
from leveret.protocols.stomp.queues import Queues
from leveret.protocols.stomp.reader import Reader
from leveret.protocols.stomp.receipts import Receipts
from leveret.protocols.stomp.subscriptions import Subscriptions
from leveret.protocols.stomp.transactions import Transactions

if TYPE_CHECKING:
    from leveret.protocols.stomp.connection import StompConnection


@final
class Conversation:
    def __init__(self, connection: StompConnection, client: Client, session_id: bytes) -> None:
        self._connection = connection
        self._version = connection.version
        self._has_remote_queues = connection.broker.registry.allows_remote_queues()
        self._router = client.vhost.router
        id_prefix = session_id + b"@@"
        self._queues = queues = Queues(client)
        self._session = Session(client, StompOutlet(connection, id_prefix), 1)
        self.subscriptions = Subscriptions(self._session, queues, self._version, id_prefix)
        self._publishing = Publishing(client, queues, self.subscriptions)
        self._transactions = Transactions(self._session)
        self._receipts = Receipts(connection.broker, connection.replies, self._version)

    def send(self, head: Head, reader: Reader, source: InputBuffer) -> bool:
        """Handle one piece of the body of a SEND. Return False if it must be handled later."""
        connection, publishing = self._connection, self._publishing
        blocked = None if reader.taken_bytes else connection.admit_publish()
        if blocked is None:
            declare = publishing.prepare(head)
            if declare is not None:
                self._receipts.may_have_stored = True
                connection.work += WORK_PER_REQUEST
                connection.run_frame(head, declare)
                return False
            blocked = publishing.store_piece(head, reader, source)
        if blocked is not None:
            connection.wait_for(blocked)
            return False
        if not reader.is_last_piece:
            connection.work += WORK_PER_REQUEST
            return True
        message = publishing.take_message(reader, source)
        if publishing.transaction_name is not None:
            self._send_in_transaction(publishing.transaction_name, message, head.receipt)
        else:
            self._publish(message, head.receipt)
        publishing.release()
        return True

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
            connection.run_frame(head, self._subscribe(head))
        elif command == b"UNSUBSCRIBE":
            connection.run_frame(head, self._unsubscribe(head))
        elif command == b"BEGIN":
            self._transactions.begin(head)
            self._answer(head)
        elif command == b"COMMIT":
            connection.run_frame(head, self._commit(head))
        elif command == b"ABORT":
            self._abort(head)
        elif command == b"DISCONNECT":
            connection.run_frame(head, self._disconnect(head))
        elif command in (b"CONNECT", b"STOMP"):
            raise StompError("Illegal command", "This connection has already logged in")
        else:
            raise StompError("Bad command", f"Could not interpret command {quoted(command)}")
        return True

    def forget(self, subscription: Subscription) -> None:
        """The broker has cancelled it."""
        self.subscriptions.forget(subscription)
        if subscription.remote_consumer is not None:
            self._receipts.forget(subscription.remote_consumer)

    def release(self) -> None:
        self._publishing.release()
        self._transactions.roll_all_back()
        self._queues.drop_own()

    def _publish(self, message: Message, receipt: bytes | None) -> None:
        session, receipts = self._session, self._receipts
        # A later sync of this node's journal would not cover a queue on another.
        session.publisher.options.wants_commit = receipt is not None or self._has_remote_queues
        outcome = self._connection.publish(session, message)
        if self._has_remote_queues:
            receipts.owe(outcome.commit)
            if outcome.refused:
                detail = "a message was refused, as its queue is full or that queue's node is down"
                receipts.note_loss(precondition_failed(detail))
        elif receipt is None:
            receipts.may_have_stored = True
            if outcome.refused and message.persistent:  # A later receipt would vouch for it.
                detail = "a queue was full, and has refused an earlier persistent message"
                receipts.note_loss(precondition_failed(detail))
        elif outcome.refused:
            raise precondition_failed("a queue is full, and has refused this message")
        if receipt is not None:
            receipts.send(receipt, None if self._has_remote_queues else outcome.commit)
            session.counts.publish_confirm += 1
            session.counts.confirm += 1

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
            if subscriptions.feed is None:
                self._receipts.may_have_stored = True
            else:
                self._receipts.note_settled(subscriptions.feed)
            self._answer(head)
        return is_done

    async def _subscribe(self, head: Head) -> None:
        connection = self._connection
        if head.receipt is not None:  # It is to follow the earlier ones, and precede the messages.
            await self._receipts.await_other_nodes()
            await connection.replies.emptied()
        await self.subscriptions.subscribe(head)
        self._receipts.may_have_stored = True
        if head.receipt is not None:
            connection.output.hold_until(self._receipts.sync_here())
            self._answer(head)

    async def _unsubscribe(self, head: Head) -> None:
        connection = self._connection
        unsubscribed = self.subscriptions.unsubscribe(head)
        if unsubscribed is None:
            detail = "UNSUBSCRIBE must refer to an existing subscription."
            about = {} if head.receipt is None else {b"receipt-id": head.receipt}
            connection.report(StompError("No subscription found", detail), about)
            return
        await connection.broker.registry.in_effect(unsubscribed)
        self._receipts.may_have_stored = True
        self._answer(head)

    async def _commit(self, head: Head) -> None:
        connection, name = self._connection, head.required(b"transaction")
        within = self._transactions.find(name)
        transaction = within.transaction
        connection.work += transaction.operations
        # If the session ends from here on, it waits for the commit and undoes what has failed.
        self._session.transaction, within.is_committing = transaction, True
        committed = await transaction.commit()
        await transaction.applying
        self._session.transaction = None
        self._transactions.remove(name)
        if len(within.receipts):
            self._receipts.begin(committed).write(within.receipts.getvalue())
        else:
            connection.replies.send(b"", committed)
        self._answer(head)

    def _abort(self, head: Head) -> None:
        name = head.required(b"transaction")
        transaction = self._transactions.find(name).transaction
        self._transactions.remove(name)
        self._connection.work += transaction.operations
        if transaction.uncommitted()[1]:  # Putting a tag back costs as much as are outstanding.
            self._connection.work += self._session.unacked.count
            self.subscriptions.note_rollback()
        transaction.rollback()
        self._answer(head)

    async def _disconnect(self, head: Head) -> None:
        last_words = BytesWriter()
        if head.receipt is not None:
            await self._receipts.await_other_nodes()
            write_receipt(last_words, head.receipt, self._version)
        self._connection.close_with(last_words.getvalue(), self._receipts.sync_here())

    def _answer(self, head: Head) -> None:
        self._receipts.send(head.receipt, None)
