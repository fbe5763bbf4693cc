"""STOMP transactions. Each is backed by a transaction of the broker, and so is atomic."""

from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64

from leveret.broker.session.session import Session
from leveret.broker.session.transaction import Transaction
from leveret.protocols.stomp.codec.client_frame import ClientFrame, short_value
from leveret.protocols.stomp.codec.errors import StompError, quoted
from leveret.protocols.stomp.codec.server_frames import write_receipt

TRANSACTIONS_MAX: Final = 256
_RECEIPT_BYTES_MAX: Final = 8 << 20


@final
class OpenTransaction:
    """A transaction between BEGIN and COMMIT or ABORT."""

    def __init__(self, session: Session) -> None:
        self.transaction = Transaction(session)
        self.receipts = BytesWriter()  # Its SENDs are not stored, or confirmed, before the commit.
        self.is_committing = False


@final
class Transactions:
    """A connection's open transactions, by name."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._open: dict[bytes, OpenTransaction] = {}
        self._receipt_bytes: i64 = 0

    def begin(self, frame: ClientFrame) -> None:
        name = short_value(b"transaction", frame.required(b"transaction"))
        if name in self._open:
            raise _bad_transaction(f"the transaction {quoted(name)} has already begun")
        if len(self._open) >= TRANSACTIONS_MAX:
            raise _bad_transaction(f"a connection may have {TRANSACTIONS_MAX} open transactions")
        self._open[name] = OpenTransaction(self._session)

    def find(self, name: bytes) -> OpenTransaction:
        found = self._open.get(name)
        if found is None:
            raise _bad_transaction(f"Invalid transaction identifier: {quoted(name)}")
        return found

    def keep_receipt(self, open_transaction: OpenTransaction, receipt: bytes, version: i64) -> None:
        """Hold back the receipt of a SEND until its transaction commits."""
        before = len(open_transaction.receipts)
        write_receipt(open_transaction.receipts, receipt, version)
        self._receipt_bytes += len(open_transaction.receipts) - before
        if self._receipt_bytes > _RECEIPT_BYTES_MAX:
            raise _bad_transaction(
                f"open transactions may owe {_RECEIPT_BYTES_MAX} bytes of receipts"
            )

    def remove(self, name: bytes) -> None:
        self._receipt_bytes -= len(self._open.pop(name).receipts)

    def roll_back_all(self) -> None:
        for open_transaction in self._open.values():
            # The session finishes a commit that is under way.
            if not open_transaction.is_committing:
                open_transaction.transaction.rollback()
        self._open = {}


def _bad_transaction(detail: str) -> StompError:
    return StompError("Bad transaction", detail)
