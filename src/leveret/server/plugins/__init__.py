"""Loads plugins, and implements the interfaces of `leveret.plugin` for them."""
