from leveret.consistent_hash.matcher import ConsistentHashMatcher
from leveret.plugin import Registry


def setup(registry: Registry) -> None:
    registry.add_matcher("x-consistent-hash", ConsistentHashMatcher, "Consistent Hashing Exchange")
