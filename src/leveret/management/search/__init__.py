"""Searches a virtual host's messages. `running.py` leads a search, and `node.py` does the work."""
