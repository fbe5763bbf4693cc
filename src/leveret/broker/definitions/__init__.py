"""Creates and deletes virtual hosts, queues, exchanges, bindings, policies and parameters.

A change takes three steps, on a single node and in a cluster alike:

1. `VirtualHost` or `AdminRecords` checks the request.
2. The `DefinitionRegistry` decides it: `LocalRegistry` at once, a cluster's by agreement.
3. Each node applies it, with `VirtualHost.add_*`, `Removals` or `AdminRecords.apply`.
"""
