"""The logs of streams: chunks of messages in segment files. Start at `log.py` and `reader.py`."""
