"""Applies the outcomes that a client gives to a session's deliveries.

A delivery's id is its tag in the broker's session, less one, cut to 32 bits.
"""

from bisect import bisect_left
from functools import partial

from mypy_extensions import i64

from leveret.broker.queue.moves.modified import ADDED_HEADER_BYTES_MAX
from leveret.broker.session.subscription import ACK, REJECT, REQUEUE, REQUEUE_AS_FAILURE
from leveret.message.amqp10 import values
from leveret.message.amqp10.field_values import headers_of_annotations
from leveret.message.amqp10.reading import ABSENT
from leveret.message.table import encode_value, join_table
from leveret.protocols.amqp10 import errors, frames
from leveret.protocols.amqp10.consumer_link import SessionSink
from leveret.protocols.amqp10.errors import AmqpError
from leveret.protocols.amqp10.frames import UINT_MAX, serial_difference
from leveret.protocols.amqp10.link import LinkSession
from leveret.protocols.amqp10.performatives import (
    Accepted,
    Modified,
    Rejected,
    Released,
    TransactionalState,
    decode,
    encode,
)
from leveret.protocols.amqp10.transfers import (
    ACCEPTED_STATE,
    RELEASED_STATE,
    DispositionFields,
    write_disposition,
)
from leveret.protocols.common.connection import WORK_PER_REQUEST
from leveret.runtime.future import Future


def apply_disposition(
    session: LinkSession, sink: SessionSink, disposition: DispositionFields, data: bytes
) -> Future | None:
    """Settle a range of deliveries. Return what the session's later frames must wait for."""
    core = session.core
    first = core.last_tag - serial_difference(core.last_tag - 1, disposition.first)
    last = min(first + ((disposition.last - disposition.first) & UINT_MAX), core.last_tag)
    count_before = core.unacked.count
    if core.before_close is not None and disposition.state != frames.TRANSACTIONAL_STATE:
        _note_settled(session, disposition, first, last)
    if disposition.state == frames.ACCEPTED:
        settling = core.settle_between(first, last, ACK, b"")
        _echo(session, disposition, ACCEPTED_STATE)
    elif disposition.state == frames.RELEASED:
        settling = core.settle_between(first, last, REQUEUE, b"")
        _echo(session, disposition, RELEASED_STATE)
    else:
        settling = _apply_other_state(session, disposition, data, first, last)
    scanned = max(min(last - first, count_before), i64(0))
    session.connection.work += 1 + count_before - core.unacked.count + (scanned >> 4)
    if sink.timed_out:
        _resume_timed_out(sink, first, last)
    return settling


def _apply_other_state(
    session: LinkSession, disposition: DispositionFields, data: bytes, first: i64, last: i64
) -> Future | None:
    session.connection.work += WORK_PER_REQUEST
    state: object = None
    if disposition.state_at != ABSENT:
        session.connection.work += (disposition.state_end - disposition.state_at) >> 2
        state = decode(data, disposition.state_at, disposition.state_end)[0]
    txn_id = state.txn_id if isinstance(state, TransactionalState) else None
    given = state.outcome if isinstance(state, TransactionalState) else state
    if not isinstance(given, Accepted | Rejected | Released | Modified):
        if not disposition.is_settled:
            return None
        if txn_id is None:
            return session.core.requeue_by_default(first, last)
        given = Released()
    outcome, headers = _outcome_of(given), _headers_of(given)
    echoed = b"" if disposition.is_settled else encode(_without_details(given))
    if txn_id is None:
        settling = session.core.settle_between(first, last, outcome, headers)
        _echo(session, disposition, echoed)
        return settling
    if headers:
        raise AmqpError(
            errors.NOT_IMPLEMENTED, "an outcome in a transaction cannot add annotations"
        )
    on_commit = None if disposition.is_settled else partial(_settle_committed, session, echoed)
    transactions = session.nodes.transactions
    doubtful = range(max(first, i64(1)), min(last, session.taken_back_through) + 1)
    transactions.fail_unless_unsettled(txn_id, session.core, doubtful)
    session.connection.work += len(doubtful)
    _note_settled(session, disposition, first, last)
    transactions.settle(txn_id, session.core, range(first, last + 1), outcome, on_commit)
    return None


def _note_settled(
    session: LinkSession, disposition: DispositionFields, first: i64, last: i64
) -> None:
    if disposition.is_settled:
        tags = range(first, last + 1)
        session.connection.work += session.nodes.transactions.note_settled(session.core, tags)


def _settle_committed(session: LinkSession, state: bytes, tag: int) -> None:
    """Settle a delivery for a client that has left that to the commit of its transaction."""
    if not session.has_ended:
        out = session.connection.output.begin()
        write_disposition(out, session.channel, False, tag - 1, tag - 1, True, state)


def _outcome_of(state: object) -> i64:
    if isinstance(state, Accepted):
        return ACK
    if isinstance(state, Rejected) or (isinstance(state, Modified) and state.undeliverable_here):
        return REJECT
    if isinstance(state, Modified) and state.delivery_failed:
        return REQUEUE_AS_FAILURE
    return REQUEUE


def _headers_of(state: object) -> bytes:
    """Return the annotations of the outcome `modified`, as a field table."""
    if not isinstance(state, Modified) or state.message_annotations is None:
        return b""
    encoded = values.encode(state.message_annotations)
    if len(encoded) > ADDED_HEADER_BYTES_MAX:
        detail = f"the annotations of an outcome may have {ADDED_HEADER_BYTES_MAX} bytes"
        raise AmqpError(errors.RESOURCE_LIMIT_EXCEEDED, detail)
    headers, annotations = headers_of_annotations(encoded), state.message_annotations
    due_ms = annotations.get("x-opt-delivery-time") if isinstance(annotations, dict) else None
    if isinstance(due_ms, int) and not state.undeliverable_here:
        headers["x-deliver-at"] = encode_value(min(int(due_ms), 1 << 62))
    return join_table(headers)


def _without_details(outcome: Accepted | Rejected | Released | Modified) -> object:
    """Return a client's state without its error or annotations, so that it fits any frame."""
    if isinstance(outcome, Modified):
        outcome = Modified(outcome.delivery_failed, outcome.undeliverable_here)
    elif isinstance(outcome, Rejected):
        outcome = Rejected()
    return outcome


def _echo(session: LinkSession, disposition: DispositionFields, state: bytes) -> None:
    """Settle the deliveries for a client that waits for that, in the receiver's mode `second`."""
    if not disposition.is_settled:
        out, first, last = session.connection.output.begin(), disposition.first, disposition.last
        write_disposition(out, session.channel, False, first, last, True, state)


def _resume_timed_out(sink: SessionSink, first: i64, last: i64) -> None:
    """Let a consumer that has timed out go on, if the range has a delivery that it lost."""
    for link in list(sink.timed_out):
        index = bisect_left(link.released_tags, first)
        if index < len(link.released_tags) and link.released_tags[index] <= last:
            link.resubscribe()
