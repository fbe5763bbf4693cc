"""The exchange types."""
