"""The entry point of the consistent-hash exchange."""

from leveret.plugin import Registry
from leveret.plugins.consistent_hash.matcher import ConsistentHashMatcher


def setup(registry: Registry) -> None:
    registry.add_matcher("x-consistent-hash", ConsistentHashMatcher, "Consistent Hashing Exchange")
