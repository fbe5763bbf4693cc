"""Segment files, which hold the messages that are checkpointed or paged out."""
