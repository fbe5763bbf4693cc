"""Verifies a data directory that no broker is using, and mends a damaged one."""
