"""The built-in plugins other than protocols."""
