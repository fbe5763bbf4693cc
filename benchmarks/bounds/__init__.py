"""Memory, disk and pauses, each held against its stated bound."""
