"""What all the stores of one virtual host use."""

from typing import final

from leveret.broker.access.users import User
from leveret.broker.broker import Broker
from leveret.broker.definitions.vhost import VirtualHost
from leveret.protocols.mqtt.state.coordinator import Coordinator
from leveret.protocols.mqtt.state.quota import Quota
from leveret.protocols.mqtt.state.records import Tables


@final
class StateContext:
    """A virtual host, with its stored tables and its quota for sessions and will messages."""

    def __init__(
        self, broker: Broker, vhost: VirtualHost, coordinator: Coordinator, quota: Quota
    ) -> None:
        self.broker = broker
        self.scheduler = broker.scheduler
        self.journal = broker.store.journal
        self.vhost = vhost
        self.coordinator = coordinator
        self.quota = quota
        self.tables = Tables(vhost)

    def is_running(self) -> bool:
        """Return whether a timer or a late answer may still change the state."""
        return not self.broker.stopping and self.vhost.deletion is None

    def is_local_user(self, user: User) -> bool:
        """Return whether the broker stores this user, as opposed to a plugin providing it."""
        return self.broker.users.is_listed(user)
