"""The MQTT 3.1, 3.1.1 and 5.0 server. docs/mqtt.md describes what clients see.

`codec` has the wire format, `state` has what outlives a connection, and `cluster` spreads that
state over several nodes. The modules in this folder serve one connection.
"""
