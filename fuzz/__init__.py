"""Coverage-guided fuzzers for the readers of each protocol, field tables and the journal.

A target is a module with `seeds()`, `check(data)` and perhaps `mutate(data, random, mutate_bytes)`.
None imports atheris, so the tests can run their seeds.
"""

TARGETS = (
    "frames",
    "amqp10",
    "amqp10_messages",
    "stomp",
    "mqtt",
    "stream",
    "tables",
    "filters",
    "journal",
)
