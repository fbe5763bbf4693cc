"""A seeded simulation of a whole cluster: three real brokers, their clients and the metadata store.

One seed chooses the queues, their features, the workload, every delay and the faults, so a failure
replays exactly. `run.py` runs a seed, and is the place to start reading.

| Part | Where |
| --- | --- |
| Time, sockets, the store and the brokers. Nothing else imports Leveret | `machines/` |
| The clients, which speak AMQP 0-9-1 | `clients/` |
| What goes wrong | `faults.py` |
| What the clients saw, and the promises that it must keep | `history.py`, `checks/` |
| One file for each feature: how to use it, and what it promises | `features/` |
| Faults put into the source, to show that the checks find them | `mutations.py` |
"""
