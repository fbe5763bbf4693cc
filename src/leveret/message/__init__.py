"""The message, its properties and field tables."""
