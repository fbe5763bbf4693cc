"""The real broker on a simulated clock and disk. One seed replays one run exactly.

`python -m tests.storage.simulation --seeds N` runs it for as long as you like.
"""
