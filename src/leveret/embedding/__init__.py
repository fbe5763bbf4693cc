"""A broker within a Python program or its tests."""

from leveret.embedding.broker import Broker
from leveret.embedding.control import BrokerControl, QueuedMessage, QueueState
from leveret.server.errors import StartError
from leveret.server.settings import SettingError

__all__ = ["Broker", "BrokerControl", "QueueState", "QueuedMessage", "SettingError", "StartError"]
