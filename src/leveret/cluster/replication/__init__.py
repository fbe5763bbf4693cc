"""Quorum and mirrored queues: several copies of a queue, one of which leads."""
