"""The logs of streams: chunks of messages in segment files. Start at `log.py` and `reader.py`.

Appends gather in an `OpenChunk`. Once sealed, the chunk goes to the journal, which makes it
durable. It waits in the `TailCache` until it is written to its `StreamSegment`.
"""
