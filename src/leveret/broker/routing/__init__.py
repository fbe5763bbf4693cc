"""Exchanges, a matcher for each built-in exchange type, and the router that follows bindings."""
