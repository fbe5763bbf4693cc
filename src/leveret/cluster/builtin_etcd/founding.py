"""Decides which node creates the store, so that seeds never form two clusters.

Invariant: a node founds only if every seed has no store, belongs to no cluster, has the same seeds,
and votes for this process. A majority would not do: two of three seeds that have lost their disks
would found a second cluster while the third is down.

A node changes its vote only between its own polls of the seeds, and never after it has founded. So
two nodes cannot each find that the other votes for them.
"""

from msgspec import Struct


class Status(Struct, frozen=True):
    """What a node that runs no member of etcd tells a node that is starting."""

    node: str
    boot_id: str
    cluster: str  # The UUID that its data directory has recorded, if any.
    definition_count: int  # Beyond those that a new data directory has.
    seed_boot_ids: list[str] = []  # Of its seeds, sorted. Empty until all of them have answered.
    vote: str = ""  # The boot id of the node that should found the cluster.
    member_urls: list[str] = []  # The members of etcd that it knows of.
    etcd_version: tuple[int, int] = (0, 0)
    generation: int = 0  # Of the store that it last used.


def vote_for(seeds: list[Status]) -> str:
    """Return the boot id of the seed that should found, or "" if a cluster exists already.

    The founder's definitions become the cluster's, so it is the seed that has the most. Of equals
    it is the one with the oldest etcd, since an older etcd cannot join a newer one.
    """
    if any(seed.cluster or seed.member_urls for seed in seeds):
        return ""
    return min(
        seeds, key=lambda seed: (-seed.definition_count, seed.etcd_version, seed.node, seed.boot_id)
    ).boot_id


def is_elected(own: Status, seeds: list[Status]) -> bool:
    """Return whether this node may found. `own` must be its status throughout the poll."""
    boot_ids = sorted({seed.boot_id for seed in seeds})
    return vote_for(seeds) == own.boot_id and all(
        seed.vote == own.boot_id and seed.seed_boot_ids == boot_ids for seed in (own, *seeds)
    )
