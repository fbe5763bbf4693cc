"""The optional behaviour of a local queue. `registry.py` lists the features in order."""
