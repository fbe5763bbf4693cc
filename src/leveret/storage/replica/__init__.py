"""The storage side of replication: what a leader sends, and how a follower applies it."""
