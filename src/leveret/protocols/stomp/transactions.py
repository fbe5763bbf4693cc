"""A connection's open transactions, by name. Each is one of the broker's, and so atomic."""

from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64

from leveret.broker.session.session import Session
from leveret.broker.session.transaction import Transaction
from leveret.protocols.stomp.errors import StompError, quoted
from leveret.protocols.stomp.frames import write_receipt
from leveret.protocols.stomp.head import Head, short_value

TRANSACTIONS_MAX: Final = 256
_RECEIPT_BYTES_MAX: Final = 8 << 20


@final
class Open:
    def __init__(self, session: Session) -> None:
        self.transaction = Transaction(session)
        self.receipts = BytesWriter()  # Of its SENDs, which are not stored before the commit.
        self.is_committing = False


@final
class Transactions:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._open: dict[bytes, Open] = {}
        self._receipt_bytes: i64 = 0

    def begin(self, head: Head) -> None:
        name = short_value(b"transaction", head.required(b"transaction"))
        if name in self._open:
            raise _bad(f"the transaction {quoted(name)} has already begun")
        if len(self._open) >= TRANSACTIONS_MAX:
            raise _bad(f"a connection may have {TRANSACTIONS_MAX} open transactions")
        self._open[name] = Open(self._session)

    def find(self, name: bytes) -> Open:
        found = self._open.get(name)
        if found is None:
            raise _bad(f"Invalid transaction identifier: {quoted(name)}")
        return found

    def keep_receipt(self, within: Open, receipt: bytes, version: i64) -> None:
        before = len(within.receipts)
        write_receipt(within.receipts, receipt, version)
        self._receipt_bytes += len(within.receipts) - before
        if self._receipt_bytes > _RECEIPT_BYTES_MAX:
            raise _bad(f"open transactions may owe {_RECEIPT_BYTES_MAX} bytes of receipts")

    def remove(self, name: bytes) -> None:
        self._receipt_bytes -= len(self._open.pop(name).receipts)

    def roll_all_back(self) -> None:
        for each in self._open.values():
            if not each.is_committing:  # Otherwise its session sees to it.
                each.transaction.rollback()
        self._open = {}


def _bad(detail: str) -> StompError:
    return StompError("Bad transaction", detail)
