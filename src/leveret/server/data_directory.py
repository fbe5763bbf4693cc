"""Opens a node's data directory, for a running node or for a command on a stopped one."""

import contextlib
from random import SystemRandom

from leveret.broker.broker import Broker
from leveret.server.loop_host import LoopHost
from leveret.server.settings import Settings
from leveret.storage.disk import LocalDisk
from leveret.storage.store import Store


def broker_on_disk(settings: Settings, host: LoopHost, resources: contextlib.ExitStack) -> Broker:
    """Lock the data directory, and return a broker on it that has recovered nothing yet.

    `resources` closes the host, the store and the disk, in that order.
    """
    random = SystemRandom()
    disk = resources.enter_context(contextlib.closing(LocalDisk(settings.data_path())))
    store = Store(host.scheduler, disk, settings.storage_limits(), random)
    resources.callback(store.close)
    resources.callback(host.close)
    options = settings.broker_options()
    return Broker(host.scheduler, store, settings.broker_limits(), random, options)
