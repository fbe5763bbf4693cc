"""Gives each field of AMQP 1.0 and of the stream protocol each type and its extreme values.

`make sweep` runs every case against a real broker, and `test_sweep.py` a seeded sample.
"""
