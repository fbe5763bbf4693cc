"""Short words for what tests do with Qpid Proton, a client of AMQP 1.0."""

import uuid
from contextlib import contextmanager, suppress

import pytest
from proton import UNDESCRIBED, Array, Data, Delivery, Endpoint, Message, ProtonException, symbol
from proton.handlers import TransactionHandler
from proton.reactor import Container, LinkOption
from proton.utils import BlockingConnection, LinkDetached

from tests.support.waiting import DEADLINE_S


class Terminus(LinkOption):
    """Sets fields of the broker's end of a link."""

    def __init__(self, *capabilities, **fields):
        self._capabilities, self._fields = capabilities, fields

    def apply(self, link):
        terminus = link.target if link.is_sender else link.source
        if self._capabilities:
            names = map(symbol, self._capabilities)
            terminus.capabilities.put_object(Array(UNDESCRIBED, Data.SYMBOL, *names))
        for name, value in self._fields.items():
            setattr(terminus, name, value)


class Proton:
    """A blocking connection with one session."""

    def __init__(self, url, container_id=None, **options):
        container = Container()
        container.container_id = container_id or str(uuid.uuid4())
        self.connection = BlockingConnection(
            url, DEADLINE_S, container, allowed_mechs="PLAIN", **options
        )
        self._links = []  # Proton stops handling a link that is collected.

    def close(self):
        with suppress(ProtonException):
            self.connection.close()

    def wait(self, condition):
        self.connection.wait(condition)

    def sender(self, address, *options, name=None):
        name = name or str(uuid.uuid4())
        self._links.append(self.connection.create_sender(address, name=name, options=[*options]))
        return self._links[-1]

    def receiver(self, address, *options, name=None, **more):
        name = name or str(uuid.uuid4())
        link = self.connection.create_receiver(address, name=name, options=[*options], **more)
        self._links.append(link)
        return link

    def round_trip(self):
        """Return once the broker has read all that was sent."""
        self.sender(None).close()

    def new_session(self):
        """Put the links that follow into another session, and return the one before."""
        policy = self.connection.conn._session_policy
        earlier, policy._default_session = policy._default_session, None
        return earlier

    def end(self, session):
        session.close()
        self.wait(lambda: session.state & Endpoint.REMOTE_CLOSED)


class Transaction(TransactionHandler):
    """A declared transaction. With `settles`, it settles each delivery as it accepts it."""

    def __init__(self, client, settles=True):
        self._client, self._state = client, None
        blocking = client.connection
        self.beneath = blocking.container.declare_transaction(blocking.conn, self, settles)
        client.wait(lambda: self._state == "declared")

    def send(self, sender, body, **fields):
        """Return the broker's outcome for the message, within the transaction."""
        delivery = self.beneath.send(sender.link, Message(body, **fields))
        self._client.wait(lambda: delivery.settled)
        transaction_id, outcome = delivery.remote.data
        assert bytes(transaction_id) == bytes(self.beneath.id)
        return outcome.descriptor

    def accept(self, receiver):
        """Accept the oldest unsettled delivery, and return it."""
        delivery = receiver.fetcher.unsettled.popleft()
        self.beneath.accept(delivery)
        return delivery

    def commit(self):
        """Return the error, if the broker has refused."""
        return self._discharge(self.beneath.commit)

    def abort(self):
        return self._discharge(self.beneath.abort)

    def on_transaction_declared(self, event):
        self._state = "declared"

    def _discharge(self, discharge):
        discharge()
        delivery = self.beneath._discharge
        self._client.wait(lambda: delivery.settled)
        return delivery.remote.condition if delivery.remote_state == Delivery.REJECTED else None


def send(sender, body, **fields):
    """Send a message, and return its outcome."""
    return sender.send(Message(body, **fields), error_states=[]).remote_state


def body_of(message):
    """Proton gives bytes as a view, which is valid only as long as its message."""
    return bytes(message.body) if isinstance(message.body, memoryview) else message.body


def take(receiver):
    """Receive and accept a message, and return its body."""
    body = body_of(receiver.receive())
    receiver.accept()
    return body


@contextmanager
def detaches(condition, text=""):
    """Expect the block to make the broker refuse or detach a link."""
    with pytest.raises(LinkDetached) as detached:
        yield
    assert detached.value.condition == condition, detached.value
    assert text in str(detached.value)
