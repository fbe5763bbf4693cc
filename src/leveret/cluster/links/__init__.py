"""The authenticated connections between two nodes."""
