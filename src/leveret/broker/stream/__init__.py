"""Streams: queues that keep their messages in a log, which many consumers read from any point.

Start at `stream.py`, which every node has for every stream. `local_stream.py` serves the writes on
the node that leads a stream, and `leader.py` is what the other nodes may ask of it.

| Job | Modules |
| --- | --- |
| Append | `local_stream`, `local_leader`, `appending` |
| Find where a reader begins | `start`, `start_text`, `seeking` |
| Read chunks, for any protocol | `chunk_reader` |
| Deliver messages, to AMQP and STOMP | `message_reader`, `records`, `messages`, `deliveries` |
| Store offsets, and choose one active consumer | `tracker`, `tracked_consumers`, `groups` |
"""
