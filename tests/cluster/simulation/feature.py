"""The interface of a feature. Every subclass in a file of `features/` joins the simulation."""

import importlib
import pkgutil
from functools import cache

from tests.cluster.simulation import features


class Feature:
    """How the workload uses one feature of the broker, and what the feature promises.

    A subclass overrides only what it needs. It is called for its own `queues`, which are a random
    choice of those that it suits.
    """

    chance = 0.15  # Of being on in a seed. Some seeds halve every chance, and some triple it.
    is_on_every_queue = False  # As it must be if it only needs a message's header.

    def __init__(self, world, random):
        self.world = world
        self.history = world.history
        self.random = random
        suited = [queue for queue in world.work_queues if self.suits(queue)]
        chosen = [queue for queue in suited if self.is_on_every_queue or random.random() < 0.7]
        self.queues = chosen or suited[:1]

    # The workload

    def suits(self, queue):
        return True

    def configure(self, queue):
        """Set the queue's arguments, before it is declared."""

    async def set_up(self):
        """Declare whatever else is needed, before the clients start."""

    def prepare(self, message):
        """Set the headers and properties of a message that is about to be published."""

    async def run(self):
        """Act beside the clients. The faults are over once `world.is_busy` is false."""

    # Exceptions to the promises in `checks/`

    def explains_absence(self, copy):
        """Return whether the queue may have discarded a copy that was never acked."""
        return False

    def explains_death(self, dead_letter):
        """Return whether the queue had cause to dead-letter it for that reason."""
        return False

    def explains_deletion(self, queue):
        """Return whether the queue had cause to delete itself."""
        return False

    def outlives_deletion(self, copy):
        """Return whether the copy must have been dead-lettered before its queue was deleted."""
        return False

    def keeps_order(self, first, second):
        """Return whether two copies must be delivered in the order in which they entered."""
        return True

    # Its own promises

    def check(self, queue):
        """Raise ViolationError if the queue's history breaks a promise of this feature."""


@cache
def all_features():
    """Return the class of each feature, by the name of its file."""
    found = {}
    for module in pkgutil.iter_modules(features.__path__):
        contents = vars(importlib.import_module(f"{features.__name__}.{module.name}")).values()
        (found[module.name],) = [value for value in contents if value in Feature.__subclasses__()]
    return found
