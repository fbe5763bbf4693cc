"""Everything outside the process that a cluster node depends on, apart from time and its disk."""

from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random, SystemRandom

from leveret.cluster.links.handshake import ClusterKeys
from leveret.cluster.links.network import Network
from leveret.cluster.links.tcp import TcpNetwork
from leveret.cluster.metadata.store import MetadataStore


@dataclass(frozen=True)
class Environment:
    """A node's store, network and randomness. A simulation replaces all of them."""

    store: MetadataStore
    network: Network = field(default_factory=TcpNetwork)
    random: Random = field(default_factory=SystemRandom)
    # Takes the secret and the cluster's UUID. The real one is slow on purpose.
    derive_keys: Callable[[str, str], ClusterKeys] = ClusterKeys.derive
