"""Verifies a data directory that no broker is using, and repairs a damaged one."""
