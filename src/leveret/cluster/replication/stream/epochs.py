"""Finds where two replicas of a stream part, from the offset at which each epoch began.

A leader gives each offset once. So two logs that have an offset from the same epoch are equal up to
there, as with Raft's log matching and Kafka's leader epochs.
"""

# The first offset of each epoch, oldest first. The keys are random, since a restore of etcd can
# bring an epoch's number about twice.
Epochs = dict[int, int]

_EPOCHS_MAX = 16  # A replica that has missed more, each with messages, is built anew.


def with_new_epoch(epochs: Epochs, epoch_id: int, end_offset: int) -> Epochs:
    """Return the table of a log that ends at that offset, and begins an epoch there."""
    with_messages = [(key, first) for key, first in epochs.items() if first < end_offset]
    # The messages of a single broker's stream count as those of its first epoch.
    return dict([*with_messages[1 - _EPOCHS_MAX :], (epoch_id, end_offset if epochs else 0)])


def common_end(one: Epochs, one_end: int, other: Epochs, other_end: int) -> int:
    """Return the offset up to which two logs are known to be equal."""
    ends, other_ends = _ends(one, one_end), _ends(other, other_end)
    return max([min(ends[key], other_ends[key]) for key in ends if key in other_ends], default=0)


def _ends(epochs: Epochs, end_offset: int) -> dict[int, int]:
    keys = sorted(epochs, key=epochs.__getitem__)
    ends = [min(epochs[key], end_offset) for key in keys[1:]] + [end_offset]
    return dict(zip(keys, ends, strict=False))
